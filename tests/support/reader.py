"""The machine of somebody who follows the manual: a service, a mirror of UD, some models and a few files."""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas

from probing.data.languages import find_language
from probing.data.sources import Release, find_files
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.naming import parse_source
from probing.progress import no_progress
from tests.support import warm
from tests.support.chat import SMOLLM
from tests.support.models import MINILM, PYTHIA, save_tiny_model
from tests.support.recipes import write_recipe_files
from tests.support.requirements import program
from tests.support.served import Serve
from tests.support.servers import Process, wait_for
from tests.support.stack import tiny_request
from tests.support.taggers import write_treebank
from tests.support.treebanks import file_server

REAL_MODELS = [MINILM, PYTHIA, SMOLLM, "facebook/dinov2-small"]
SHRUNK_MODELS = ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]
"""Each of these names leads to a narrow random model."""
REAL_TREEBANKS = {
    "UD_Lithuanian-HSE@2.1": "ud/r2.1/UD_Lithuanian",
    "UD_Belarusian-HSE@2.1": "ud/r2.1/UD_Belarusian",
    "UD_Lithuanian-HSE@2.17": "ud/recent/UD_Lithuanian-HSE",
}
"""Any other name leads to a made-up language with Case and Number."""


@dataclass(frozen=True)
class Reader:
    service: Serve
    files: Path
    environment: dict[str, str]
    warm: list[str]

    def run(self, language, code, folder):
        """What it prints. Any command that fails, and any HTTP error, fails the test."""
        code = code.replace("http://127.0.0.1:8000", self.service.url)
        code = code.replace("http://127.0.0.1:5001", self.service.mlflow_url)
        functions = f"""
            dimprobe() {{ {shlex.join(self.warm)} dimprobe "$@"; }}
            curl() {{ {program("curl")} --fail "$@"; }}
            jq() {{ {program("jq")} "$@"; }}
        """
        shell = ["bash", "-e", "-o", "pipefail", "-c", functions + code]
        done = subprocess.run(
            [*self.warm, "python", code] if language == "python" else shell,
            cwd=folder,
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{code}\n{done.stderr[-3000:]}"
        return done.stdout


@contextmanager
def reader_with(treebanks, folder, test_data):
    """`treebanks` are the UD names that the mirror must serve."""
    with ExitStack() as running:
        archives = dict(archive(Release.parse(name), folder, test_data) for name in treebanks)
        mirror, _ = running.enter_context(file_server(archives))
        environment = {
            "DIMPROBE_CACHE": str(folder / "cache"),
            "DIMPROBE_UD_URL": mirror,
            "DIMPROBE_FASTTEXT_URL": mirror,
            "HF_HUB_CACHE": str(save_models(folder / "hub")),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        service = running.enter_context(Serve(folder, **environment))
        service.client.submit(**tiny_request(folder)).wait()  # Some pages look back at past work.
        environment |= {"DIMPROBE_HOME": str(service.home), "DIMPROBE_URL": service.url}
        address = folder / "socket"
        command = ["-P", warm.__file__, str(address)]
        python = running.enter_context(Process([sys.executable, *command], folder / "warm.log", environment))
        wait_for(lambda: address.exists() or not python.is_running, python.output)
        assert python.is_running, python.output()
        files = write_files(folder / "files", test_data)
        yield Reader(service, files, environment, [sys.executable, "-S", *command])


def archive(release, folder, test_data):
    """A treebank's path on the mirror, and what is served there."""
    if str(release) in REAL_TREEBANKS:
        files = test_data / REAL_TREEBANKS[str(release)]
    else:
        language = find_language(release.repository.removeprefix("UD_").partition("-")[0])
        files = write_treebank(folder / str(release), language.code, {"train": 200, "dev": 30, "test": 30})
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as tar:
        tar.add(files, release.repository)
    return f"/{release.repository}/archive/refs/tags/r{release.number}.tar.gz", [packed.getvalue()]


def save_models(hub):
    """A Hugging Face cache."""
    from transformers import AutoTokenizer

    def place(name):
        return hub / f"models--{name.replace('/', '--')}"

    hub.mkdir()
    for name in REAL_MODELS:
        checkpoint = Checkpoint(parse_source(name))
        checkpoint.fetch_tokenizer(), checkpoint.fetch_weights(no_progress)
        place(name).symlink_to(checkpoint.folder.parents[1])
    shape, tokenizer = {"num_hidden_layers": 12, "hidden_size": 64}, AutoTokenizer.from_pretrained(MINILM)
    for seed, name in enumerate(SHRUNK_MODELS):
        commit = f"{seed:040}"
        snapshot = place(name) / "snapshots" / commit
        save_tiny_model(snapshot, seed=seed, vocab_size=len(tokenizer), max_position_embeddings=512, **shape)
        tokenizer.save_pretrained(snapshot)
        (place(name) / "refs").mkdir()
        (place(name) / "refs/main").write_text(commit)
    return hub


def write_files(folder, test_data):
    """What the manual takes its reader to have."""
    shutil.copytree(find_files("sample")["train"][0].parent, folder / "my-treebank")
    reviews = pandas.read_csv(test_data / "labelled/nusax-english/valid.csv")
    reviews.to_csv(folder / "reviews.csv", index=False)
    pairs = pandas.read_json(test_data / "pairs/agreement/simple_test.json", lines=True)[:40]
    pairs = pairs[["clean_prefix", "patch_prefix", "clean_answer", "patch_answer"]].map(str.strip)
    pairs.to_csv(
        folder / "pairs.csv", index=False, header=["prefix", "other_prefix", "answer", "other_answer"]
    )
    untagged = Path(write_treebank(folder.with_name("untagged"), "xt", {"train": 300}), "xt-ud-train.conllu")
    sentences = untagged.read_text().strip().split("\n\n")
    lines = (" ".join(word.split("\t")[1] for word in sentence.splitlines()) for sentence in sentences)
    (folder / "sentences.txt").write_text("\n".join(lines) + "\n")
    write_recipe_files(folder, test_data)
    return folder
