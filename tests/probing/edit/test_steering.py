"""Steering, against plain hooks and against a model whose mechanism is known."""

import copy
import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from safetensors.torch import save_file

import probing
from probing import DimprobeError
from probing.schema.edits import SteerResult
from probing.stats.intervals import ratio_interval, share_interval
from tests.support.chat import labelled_texts, save_chat_model, save_judge
from tests.support.circuit import agreement_pairs, save_circuit
from tests.support.models import save_tiny_model

PROMPTS = ["the", "a ox sees the elk", "see 7 the", "elk elk"]
NEW = 6
TABLE = labelled_texts()


class Lab:
    """A random chat model, probed on plain texts over all its neurons."""

    def __init__(self, folder):
        self.name = save_chat_model(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.name).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.name, padding_side="left", pad_token="<|end|>"
        )
        self.outcome = self.probe(TABLE)
        self.result = self.outcome.results[0]
        self.neurons = self.train(site="mlp", layers="all")

    def probe(self, table, **fields):
        joint = {"site": "mlp", "joint": True, "k": 6}
        return probing.run(table, model=self.name, quiet=True, **joint | fields)

    def train(self, **fields):
        return probing.activations(list(TABLE.text[:60]), model=self.name, quiet=True, **fields).array

    def ids(self, text):
        return [0, *self.tokenizer.encode(text)]

    @contextmanager
    def hooked(self, change, modules=None):
        """`change` is from a module's number and its input to the new input."""

        def hook(number, state):
            return torch.cat([state[:, :1], change(number, state[:, 1:]).float()], 1)

        modules = modules or [block.mlp.down_proj for block in self.model.model.layers]
        handles = [
            module.register_forward_pre_hook(
                lambda _, args, number=number: (hook(number, args[0]), *args[1:])
            )
            for number, module in enumerate(modules)
        ]
        yield
        for handle in handles:
            handle.remove()

    def adding(self, shift):
        whole = torch.zeros(3 * 64)
        whole[self.result.dimensions] = torch.tensor(shift[self.result.dimensions])
        return self.hooked(lambda block, state: state + whole.view(3, 64)[block])

    def greedy(self, prompts=None):
        """One prompt at a time, with no cache and no `generate`."""
        texts = []
        for prompt in prompts or map(self.ids, PROMPTS):
            ids = list(prompt)
            while len(ids) < len(prompt) + NEW and (ids[-1] != 1 or len(ids) == len(prompt)):
                ids.append(int(self.model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
            texts.append(self.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True))
        return texts

    def steer(self, outcome=None, prompts=PROMPTS, **fields):
        steered = (outcome or self.outcome).steer(prompts, max_new_tokens=NEW, quiet=True, **fields)
        return steered, {(each.method, each.strength): each for each in steered.results}


def gap(vectors, value="cat"):
    own = (TABLE.label[:60] == value).to_numpy()
    return vectors[own].mean(0) - vectors[~own].mean(0)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("steering"))


def test_greedy_output_and_loss_are_those_of_plain_hooks_with_no_cache(lab):
    steered, points = lab.steer(toward="cat", strengths=[0, 8], batch_size=3, loss_text=PROMPTS)

    def loss():
        inputs = [torch.tensor(lab.ids(text)) for text in PROMPTS]
        logits = torch.cat([lab.model(ids[None]).logits[0, 1:-1] for ids in inputs])
        return float(torch.nn.functional.cross_entropy(logits, torch.cat([ids[2:] for ids in inputs])))

    plain, base = lab.greedy(), loss()
    assert [points[method, 0].generations for method in ("none", "selected", "random", "dense")] == [
        plain
    ] * 4
    assert (steered.loss, points["selected", 0].loss_change) == (pytest.approx(base, abs=1e-4), 0)
    dense = torch.tensor(8 * gap(lab.train(layers=[2])))
    for method, hooks in {
        "selected": lab.adding(8 * gap(lab.neurons)),
        "dense": lab.hooked(lambda _, state: state + dense, [lab.model.model.layers[2]]),
    }.items():
        with hooks:
            assert points[method, 8].generations == lab.greedy() != plain
            assert points[method, 8].loss_change == pytest.approx(loss() - base, abs=1e-4)


def test_erasing_is_that_of_plain_hooks(lab):
    _, points = lab.steer(erase=True)
    chosen = torch.zeros(3 * 64, dtype=torch.bool).index_fill(0, torch.tensor(lab.result.dimensions), True)
    means = torch.tensor(lab.neurons.mean(0)).view(3, 64)
    with lab.hooked(lambda block, state: torch.where(chosen.view(3, 64)[block], means[block], state)):
        assert points["selected", 1].generations == lab.greedy()
    residual = lab.train(layers=[2])
    gaps, mean = torch.tensor(np.stack([gap(residual), gap(residual, "dog")])), torch.tensor(residual.mean(0))
    with lab.hooked(
        lambda _, state: state - (state - mean) @ gaps.pinverse() @ gaps, [lab.model.model.layers[2]]
    ):
        assert points["dense", 1].generations == lab.greedy() != points["none", 0].generations


def test_random_dimensions_are_others_of_the_same_layers_moved_as_far(lab):
    model = copy.deepcopy(lab.model)
    outcome = probing.run(
        TABLE, model=model, tokenizer=lab.tokenizer, site="mlp", layers=[2], k=6, quiet=True
    )
    mlp, changes = model.model.layers[1].mlp, []

    def note(module, inputs, _):
        if inputs[0].shape[:2] == (2, 9):  # The two prompts, and nothing else.
            changes.append((inputs[0] - before[-1]).numpy())

    before = []
    mlp.down_proj.register_forward_pre_hook(lambda _, inputs: before.append(inputs[0].clone()))
    mlp.down_proj.register_forward_hook(note)
    steered, _ = lab.steer(
        outcome,
        ["the ox sees elk a see the ox"] * 2,
        toward="cat",
        strengths=[3],
        loss_text=["a a a a a a a"],
    )
    _, selected, random, _ = changes

    assert not random[:, 0].any()
    moved = [np.flatnonzero(row) for row in random[:, -1]]
    assert set(moved[0]) != set(moved[1])
    assert not {*np.concatenate(moved)} & {*outcome.results[0].dimensions}
    for change in (selected[0, 1], random[0, 1], random[1, -1]):
        np.testing.assert_allclose(np.sort(change[change != 0]), np.sort(steered.shift) * 3, atol=1e-5)


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_a_block_steers_the_callers_own_generate(lab, cache):
    inputs = lab.tokenizer([f"<|start|>{prompt}" for prompt in PROMPTS], padding=True, return_tensors="pt")
    with lab.outcome.steering(lab.model, toward="cat", strength=8):
        output = lab.model.generate(**inputs, max_new_tokens=NEW, do_sample=False, **cache)
    with lab.adding(8 * gap(lab.neurons)):
        assert lab.tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], True) == lab.greedy()


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_another_architectures_cache_changes_nothing(kind, tmp_path):
    name = save_tiny_model(tmp_path, kind, head="AutoModelForCausalLM", initializer_range=0.3)
    outcome = probing.run(TABLE, model=name, joint=True, k=5, quiet=True)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(name), torch.tensor([[2, 5, 6]])
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }

    def logits(use_cache):
        return torch.stack(model.generate(ids, use_cache=use_cache, **options).logits)

    with outcome.steering(model, toward="cat", strength=10):
        cached, afresh = logits(use_cache=True), logits(use_cache=False)
    torch.testing.assert_close(cached, afresh, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(cached, logits(use_cache=True), atol=0.1)


def test_a_block_leaves_the_model_as_it_was_and_strength_zero_changes_nothing(lab):
    model, ids = copy.deepcopy(lab.model).train(), torch.tensor([lab.ids("the ox")])

    def sampled():
        torch.manual_seed(0)
        return model.generate(ids, max_new_tokens=20, do_sample=True).tolist()

    def state():
        hooks = [
            (len(each._forward_hooks), len(each._forward_pre_hooks), each.training)
            for each in model.modules()
        ]
        return hooks, model.config.to_dict(), sampled()

    before = state()
    with lab.outcome.steering(model, toward="cat", strength=0):
        assert sampled() == before[-1]
    with pytest.raises(KeyError), lab.outcome.steering(model, toward="cat", strength=30):
        raise KeyError(sampled() != before[-1] or pytest.fail("It was not steered."))
    assert state() == before


def test_a_saved_result_steers_alike_and_saves_its_vectors(lab, tmp_path):
    loaded = probing.load(lab.outcome.save(tmp_path / "probe"))
    (first, _), (second, points) = (
        lab.steer(each, toward="CAT", strengths=[4], samples=2) for each in (None, loaded)
    )
    vectors = load_file(second.save(tmp_path / "out") / "steering.safetensors")

    assert first.results == second.results
    assert len(set(points["none", 0].generations)) == 2 * len(PROMPTS)
    whole = np.concatenate([vectors.get(f"selected/L{layer}.mlp", np.zeros(64)) for layer in (1, 2, 3)])
    assert set(np.flatnonzero(whole)) == set(lab.result.dimensions)
    np.testing.assert_allclose(
        whole[lab.result.dimensions], gap(lab.neurons)[lab.result.dimensions], atol=1e-5
    )
    np.testing.assert_allclose(vectors["dense/L2.residual"], gap(lab.train(layers=[2])), atol=1e-5)


def test_a_result_from_before_steering_uses_its_test_texts_or_says_what_to_do(lab, tmp_path):
    words = lab.probe("sample", attributes=["Tense"], k=2, joint=False)
    assert lab.steer(words, toward="Past", strengths=[1])[0].loss_tokens > 100
    for name, outcome in {"texts": lab.outcome, "words": words}.items():
        next(outcome.save(tmp_path / name).glob("*/steering_basis.json")).unlink()
    steered, _ = lab.steer(probing.load(tmp_path / "texts"), toward="cat", strengths=[1])

    assert "half of its test texts" in steered.notes[0]
    assert np.corrcoef(steered.shift, gap(lab.neurons)[lab.result.dimensions])[0, 1] > 0.7
    with pytest.raises(DimprobeError, match="dimprobe rerun"):
        lab.steer(probing.load(tmp_path / "words"), toward="Past")


def test_a_chat_probe_steers_the_answer_to_each_prompt(lab):
    outcome = lab.probe(TABLE, chat=True, tokens="user")
    talks = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    ids = [
        lab.tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
        for talk in talks
    ]
    for probed, prompts, fields in [
        (outcome, PROMPTS, {}),
        (None, talks, {}),
        (None, PROMPTS, {"chat": True}),
    ]:
        steered, _ = lab.steer(probed, prompts, toward="cat", strengths=[8], **fields)
        assert steered.results[0].generations == lab.greedy(ids) != steered.results[1].generations


def test_a_number_is_steered_along_its_line(lab):
    numbers = np.array(
        [text.count("ox") + 3 * text.endswith("cat") + at / 1000 for at, text in enumerate(TABLE.text)]
    )
    outcome = lab.probe(TABLE.assign(label=numbers), label_type="number")
    slopes = np.polyfit(numbers[:60], lab.neurons[:, outcome.results[0].dimensions], 1)[0]
    shifts = {aim: lab.steer(outcome, toward=aim, strengths=[1])[0].shift for aim in (1, 3, "high", "low")}

    moved = np.subtract(shifts[3], shifts[1])
    assert np.linalg.norm(moved - 2 * slopes) < 0.2 * np.linalg.norm(moved)
    assert np.dot(shifts["high"], slopes) > 0 > np.dot(shifts["low"], slopes)
    with pytest.raises(DimprobeError, match="is a number from"):
        lab.steer(outcome, toward=1900)


def test_an_saes_features_are_steered_through_its_decoder(lab, tmp_path):
    decoder = torch.nn.functional.normalize(torch.randn(96, 32, generator=torch.Generator().manual_seed(0)))
    weights = {
        "W_enc": decoder.T.contiguous(),
        "W_dec": decoder,
        "b_enc": torch.zeros(96),
        "b_dec": torch.zeros(32),
    }
    save_file(weights, tmp_path / "sae_weights.safetensors")
    about = {"d_in": 32, "d_sae": 96, "architecture": "standard", "hook_name": "blocks.0.hook_resid_post"}
    (tmp_path / "cfg.json").write_text(json.dumps(about))
    outcome = probing.run(TABLE, model=lab.name, sae=str(tmp_path), k=4, quiet=True)
    _, points = lab.steer(outcome, toward="cat", strengths=[8])
    chosen = outcome.results[0].dimensions
    shift = 8 * torch.tensor(gap(lab.train(sae=str(tmp_path)).toarray())[chosen]) @ decoder[chosen]
    with lab.hooked(lambda _, state: state + shift, [lab.model.model.layers[1]]):
        assert points["selected", 8].generations == lab.greedy() != points["none", 0].generations
    assert lab.steer(outcome, erase=True)[1]["selected", 1].loss_change


def test_the_dimension_that_carries_number_changes_the_verb_and_random_ones_do_not(tmp_path):
    pairs, judge = agreement_pairs(), save_judge(tmp_path / "judge")
    texts = pairs[["prefix", "answer"]].set_axis(["text", "label"], axis=1)
    outcome = probing.run(
        texts, model=save_circuit(tmp_path / "m"), layers=[1], pooling="last", k=1, quiet=True
    )
    singular = list(pairs.prefix[pairs.answer == "sees"])
    steered = outcome.steer(
        singular, toward="see", strengths=[0.2, 1], judge=judge, max_new_tokens=1, quiet=True
    )
    shares = {(each.method, each.strength): each.judged_share for each in steered.results}

    assert (outcome.results[0].dimensions, steered.judge_label) == ([0], "SEE")
    assert [shares[each] for each in [("none", 0), ("selected", 0.2), ("selected", 1), ("dense", 1)]] == [
        0,
        0,
        1,
        1,
    ]
    assert shares["random", 1] < 0.2
    with pytest.raises(DimprobeError, match="labels are SEE, SEES"):
        outcome.steer(singular, erase=True, judge=judge, quiet=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "give either a value"),
        ({"toward": "fox"}, "Its values are bird, cat, dog"),
        ({"toward": "cat", "prompts": [" "]}, "There are 0 prompts"),
        ({"toward": "cat", "prompts": ["the"] * 1001}, "Give 1 to 1,000"),
        ({"toward": "cat", "prompts": ["the"] * 1000, "samples": 100}, "the limit is 2,000,000"),
        ({"toward": "cat", "prompts": ["the", "the ox " * 62]}, "Prompt 2 has .* over the 128"),
        ({"toward": "cat", "strengths": [1e9]}, "strengths: input should be less"),
        ({"toward": "cat", "loss_text": ["a"]}, "too short"),
        ({"toward": "cat", "dense_layer": 9}, "has no layer 9"),
    ],
)
def test_a_bad_request_is_refused(lab, fields, cause):
    with pytest.raises(DimprobeError, match=cause):
        lab.steer(**fields)


def test_a_model_that_cannot_be_steered_is_refused(lab, tmp_path):
    masked = save_tiny_model(tmp_path / "bert", head="AutoModelForMaskedLM")
    with pytest.raises(DimprobeError, match="needs a causal language model"):
        lab.steer(probing.run(TABLE, model=masked, k=1, quiet=True), toward="cat")
    with pytest.raises(DimprobeError, match="does not sort texts"):
        lab.steer(toward="cat", judge=masked)
    with pytest.raises(DimprobeError, match="Choose one result with layer"):
        lab.steer(lab.probe(TABLE, joint=False, layers=[1, 2], k=1), toward="cat")
    other = save_tiny_model(tmp_path / "other", "llama", head="AutoModelForCausalLM", intermediate_size=48)
    with (
        pytest.raises(DimprobeError, match="another shape"),
        lab.outcome.steering(transformers.AutoModelForCausalLM.from_pretrained(other), toward="cat"),
    ):
        pytest.fail("It was steered.")


def test_a_control_is_read_off_at_equal_loss(lab):
    def point(method, strength, loss, share):
        fields = {"loss_change": loss, "loss_interval": None, "judged_share": share, "generations": []}
        return SteerResult(method=method, strength=strength, **fields)

    # The dense effect is 0.1 a unit of strength, and its loss 0.01 a unit squared.
    results = [point("none", 0, 0, 0.4), point("dense", 4, 0.16, 0.8), point("dense", 1, 0.01, 0.5)]
    outcome = lab.steer(toward="cat", strengths=[1])[0].model_copy(update={"results": results})
    assert outcome.share_at_loss_of(point("selected", 9, 0.04, 0), "dense") == pytest.approx(0.6)
    assert outcome.share_at_loss_of(point("selected", 9, 0.2, 0), "dense") is None
    results[1] = point("dense", 16, 2.56, 1)
    assert outcome.share_at_loss_of(point("selected", 9, 0.04, 0), "dense") is None


@pytest.mark.parametrize("concentration", [0.5, 1000])
def test_intervals_cover_the_truth_whether_or_not_a_prompts_samples_agree(concentration):
    generator, covered = np.random.default_rng(0), []
    for _ in range(1000):
        chances = generator.beta(0.8 * concentration, 0.2 * concentration, size=(25, 1))
        verdicts = (generator.random((25, 8)) < chances).astype(float)
        sizes = generator.integers(5, 60, size=40)
        losses = sizes * (0.8 + generator.normal(size=40) / (1 + concentration)) + generator.normal(size=40)
        covered.append(
            [low <= 0.8 <= high for low, high in (share_interval(verdicts), ratio_interval(losses, sizes))]
        )
    assert np.mean(covered, 0) == pytest.approx([0.955, 0.95], abs=0.025)
