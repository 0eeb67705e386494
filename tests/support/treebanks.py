"""Small treebanks written on the spot, and a local server to download them from."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
from probing.schema.probe_request import ProbeSettings


def row(word_id, form, feats="_", *, upos="NOUN", lemma=None, head=0, deprel="dep", misc="_"):
    return "\t".join(map(str, [word_id, form, lemma or form, upos, "_", feats, head, deprel, "_", misc]))


def span(ids, form, misc="_"):
    return "\t".join([ids, form, *"_______", misc])


def conllu(*sentences):
    """Each sentence is a list of lines."""
    return "".join("\n".join(lines) + "\n\n" for lines in sentences)


def write(folder, content, name="words.conllu"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def settings_for(treebank, **options):
    return ProbeSettings(dataset=str(treebank), **options)


def load(dataset, **options):
    return prepare_dataset(settings_for(dataset, **options), Context())


def reading_of(dataset):
    """All that a probe can see of a corpus."""
    return dataset.spans.by_text(), dataset.lemmas, dataset.labels, dataset.split.tolist(), dataset.digest


@contextmanager
def file_server(replies):
    """Serve `replies`: path → a list of answers, the last of which repeats. Yields the URL and the paths asked.

    An answer is the body, a status, or a function of the request's handler.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answers = replies.get(self.path, [404])
            answer = answers[min(asked.count(self.path), len(answers) - 1)]
            asked.append(self.path)
            if isinstance(answer, int):
                self.send_error(answer)
            elif isinstance(answer, bytes):
                self.reply(answer, {"Content-Length": len(answer)})
            else:
                answer(self)

        def do_HEAD(self):
            self.do_GET()

        def reply(self, body, headers, status=200):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
            thread.join()
