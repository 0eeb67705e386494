"""`python -m tests.compatibility.write_home NAME` stores a small home folder as this version writes it."""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from probing.schema.probe_request import ProbeSettings
from service.client import Client
from tasks.queue.tracker import Tracker
from tasks.worker.local import run_locally
from tests.support.api import App, serving
from tests.support.circuit import agreement_pairs, save_circuit
from tests.support.media import save_media_model, save_pictures
from tests.support.stack import tiny_request

HOMES = Path(__file__).with_name("homes")


def write_home(folder):
    """A probe of uploads with every check, its rerun, local ones, a study, a tagger, a failed job and a queued one."""
    app = App(folder)
    request = tiny_request(folder)
    with serving(app.flask) as url:
        client = Client(url, quiet=True)
        checks = {"bootstrap": 50, "controls": ["random_labels"], "rankings": ["probeless"], "stability": 2}
        probe = app.run(client.submit(**request | checks, name="checked", tags={"paper": "one"}).id)
        app.run(client.rerun(probe).id)
        run_locally(app.backend.config, "probe", ProbeSettings(**request))
        treebank, model = request.pop("dataset"), request.pop("model")
        study = client.study(datasets=[treebank], models=[model], **request)
        for member in client.jobs(parent_id=study.id):
            app.run(member.id)
        app.backend.leases.follow_members()
        app.run(study.id)
        (folder / "words.vec").write_text("2 2\nThe 1 0\ndogs 0 1\n")
        small = {
            "encoder": folder / "words.vec",
            "encoder_layer": 0,
            "hidden_width": 16,
            "learning_rate": 0.02,
        }
        app.run(client.train_tagger("sample", preset="multilingual", target_size=150, upsample=2, **small).id)
        app.fail(client.submit("sample", attributes=["Mood"]).id, "No such attribute.", "attributes")
        add_neuron_jobs(app, client)
        tracker = Tracker(app.backend)
        for job_id in app.backend.outbox.due():
            tracker.catch_up(job_id)
        client.submit(treebank, model=model, **request)
    app.backend.close()
    return app.home


def add_neuron_jobs(app, client):
    """Named jobs on a tiny model, which the home keeps so that they can be used again."""
    model, pairs = save_circuit(app.data / "model"), agreement_pairs()
    shutil.copytree(model, app.home / "model")
    texts = pairs[["prefix", "answer"]].set_axis(["text", "label"], axis=1)
    lengths = texts.assign(label=texts.text.str.len() + texts.index / 1000)
    neurons = {"model": model, "k": 3, "pooling": "last", "bootstrap": 50}
    joint = app.run(client.submit(texts, name="joint", **neurons).id)
    app.run(client.submit(lengths, name="numbers", **neurons).id)
    app.run(client.cards(joint, name="cards").id)
    app.run(
        client.steer(joint, ["the dog"], toward="see", strengths=[2], max_new_tokens=3, name="steering").id
    )
    app.run(client.patch(pairs, model=model, site="mlp", joint=True, k=3, name="circuit").id)
    app.run(client.ablate(texts, model=model, values=["see"], k=2, name="ablation").id)
    ordinary = {"calibration": list(texts.text[texts.label == "sees"]), "false_positive_rate": 0.1}
    app.run(
        client.monitor(joint, ["a cat", "a dog the cats a dog"], value="see", name="monitor", **ordinary).id
    )
    app.run(client.transfer(joint, texts, name="transfer").id)
    app.run(client.answer(texts, model=model, answer_column="label", max_new_tokens=1, name="answers").id)
    pictures, vision = save_pictures(app.data / "pictures", 10), save_media_model(app.data / "vit", "vit")
    app.run(client.submit(pictures, model=vision, k=1, bootstrap=50, name="pictures").id)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        home = write_home(Path(folder))
        # Pictures are most of the size, and no code reads them back.
        for picture in (path for path in home.rglob("*") if path.suffix in (".png", ".svg", ".pdf", ".html")):
            picture.unlink()
        (home / "secrets.json").unlink()
        shutil.make_archive(HOMES / sys.argv[1], "zip", home)
