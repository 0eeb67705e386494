"""Steering, against plain hooks and against a model whose mechanism is known."""

import copy
import json
from contextlib import contextmanager

import numpy as np
import pandas
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import probing
from probing import DimprobeError
from probing.stats.intervals import ratio_interval, share_interval
from tests.support.chat import labelled_texts, save_chat_model, save_judge, save_sae
from tests.support.circuit import USED, agreement_pairs, save_circuit
from tests.support.models import save_tiny_model

PROMPTS = ["the", "a ox sees the elk", "see 7 the", "elk elk"]
NEW = 6
_HYBRID = {
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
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
        steered = (outcome or self.outcome).steer(
            prompts, max_new_tokens=NEW, quiet=True, **{"dense_layer": 2} | fields
        )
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
    by_value = torch.tensor(
        np.stack([lab.neurons[TABLE.label[:60] == value].mean(0) for value in ("bird", "cat", "dog")])
    )
    means = by_value.gather(0, by_value.abs().argmin(0, keepdim=True)).view(3, 64)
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
        if (
            inputs[0].shape[:2] == (2, 9) and not torch.is_grad_enabled()
        ):  # The two prompts, and nothing else.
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
    _, effect, _, random, _ = changes

    assert not random[:, 0].any()
    moved = [np.flatnonzero(row) for row in random[:, -1]]
    assert set(moved[0]) != set(moved[1])
    assert not {*np.concatenate(moved)} & {*steered.effect.dimensions}
    for change in (effect[0, 1], random[0, 1], random[1, -1]):
        np.testing.assert_allclose(
            np.sort(change[change != 0]), np.sort(steered.effect.values) * 3, atol=1e-5
        )


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_a_block_steers_the_callers_own_generate(lab, cache):
    inputs = lab.tokenizer([f"<|start|>{prompt}" for prompt in PROMPTS], padding=True, return_tensors="pt")
    with lab.outcome.steering(lab.model, toward="cat", strength=8):
        output = lab.model.generate(**inputs, max_new_tokens=NEW, do_sample=False, **cache)
    with lab.adding(8 * gap(lab.neurons)):
        assert lab.tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], True) == lab.greedy()


@pytest.mark.parametrize("kind", ["gpt2", "mamba", "qwen3_5_text"])
def test_another_architectures_cache_changes_nothing(kind, tmp_path):
    name = save_tiny_model(
        tmp_path,
        kind,
        head="AutoModelForCausalLM",
        initializer_range=0.3,
        **_HYBRID if "qwen" in kind else {},
    )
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

    # By hand, with no mask and no positions to say which token is first.
    with outcome.steering(model, toward="cat", strength=10):
        whole, start = model(ids).logits, model(ids[:, :2], use_cache=True)
        cache = {name: each for name, each in start.items() if isinstance(each, transformers.Cache)}
        torch.testing.assert_close(
            model(ids[:, 2:], use_cache=True, **cache).logits[0, 0], whole[0, 2], atol=1e-3, rtol=1e-3
        )
    torch.testing.assert_close(whole[0, 0], model(ids).logits[0, 0])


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
        lab.steer(each, dataset=TABLE, toward="CAT", strengths=[4], samples=2) for each in (None, loaded)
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


def test_a_folder_hides_no_texts_and_steers_from_its_dataset_its_old_basis_or_its_test_scores(lab, tmp_path):
    file = next(lab.outcome.save(tmp_path).glob("*/steering_basis.json"))
    assert not any(text in file.read_text() for text in TABLE.text)
    steered, _ = lab.steer(probing.load(tmp_path), toward="cat", strengths=[1])
    assert "half of the test texts" in steered.notes[0]

    kept = [
        {"text": text, "place": [0, len(text)], "value": ["bird", "cat", "dog"].index(label)}
        for text, label in zip(TABLE.text, TABLE.label, strict=True)
    ]
    file.write_text(
        json.dumps(
            json.loads(file.read_text()) | {"format_version": 1, "examples": kept[:60], "held_out": kept[75:]}
        )
    )
    old, new = (lab.steer(each, toward="cat", strengths=[1])[0] for each in (probing.load(tmp_path), None))
    assert old.effect.dimension_names == new.effect.dimension_names

    file.unlink()
    measured, _ = lab.steer(probing.load(tmp_path), dataset=TABLE, toward="cat", strengths=[1])
    np.testing.assert_allclose(measured.shift, new.shift, atol=1e-5)


def test_a_probe_of_words_steers(lab):
    words = lab.probe("sample", attributes=["Tense"], k=2, joint=False)
    assert lab.steer(words, toward="Past", strengths=[1])[0].loss_tokens > 100


def test_without_strengths_the_methods_cost_the_same_and_controls_can_be_left_out(lab):
    steered, _ = lab.steer(toward="cat", controls=["dense"])
    assert [each.method for each in steered.results] == [
        "none",
        "effect",
        "effect",
        "dense",
        "dense",
    ]
    assert [each.loss_change for each in steered.results[1:]] == pytest.approx([0.05, 0.2] * 2, rel=0.1)


def test_the_outcome_steers_the_callers_own_generate_by_effect(lab, tmp_path):
    steered, points = lab.steer(toward="cat", strengths=[8], controls=[])
    with probing.load(steered.save(tmp_path)).steering(lab.model):
        assert lab.greedy() == points["effect", 8].generations != points["none", 0].generations


def test_an_instruction_goes_before_each_prompt(lab):
    _, points = lab.steer(toward="cat", strengths=[1], controls=[], instruction="see a cat")
    talks = [[{"role": "user", "content": f"see a cat\n\n{prompt}"}] for prompt in PROMPTS]
    ids = [
        lab.tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
        for talk in talks
    ]
    assert points["instruction", 0].generations == lab.greedy(ids)


def test_a_compiled_model_is_steered(lab):
    model, ids = copy.deepcopy(lab.model), torch.tensor([lab.ids("the ox sees")])
    model.forward = torch.compile(model.forward, backend="eager")
    model(ids)
    with lab.outcome.steering(model, toward="cat", strength=8):
        found = model(ids).logits
    with lab.adding(8 * gap(lab.neurons)):
        torch.testing.assert_close(found, lab.model(ids).logits, atol=1e-4, rtol=1e-4)


def test_effect_steers_by_the_neurons_that_are_used_and_the_dense_control_is_at_its_best_layer(tmp_path):
    pairs, judge = agreement_pairs(), save_judge(tmp_path / "judge")
    texts = pandas.DataFrame({"text": pairs.prefix + " " + pairs.answer, "label": pairs.answer})
    outcome = probing.run(texts, model=save_circuit(tmp_path / "m"), k=2, quiet=True)
    singular = list(pairs.prefix[pairs.answer == "sees"])
    options = {"toward": "see", "strengths": [12], "judge": judge, "max_new_tokens": 1, "quiet": True}
    steered = outcome.steer(singular, **options)
    assert set(steered.effect.dimension_names) <= {f"L2.mlp.{index}" for index in USED}
    assert (steered.best("effect").judged_share, steered.best("random").judged_share) == (
        1,
        pytest.approx(0, abs=0.2),
    )
    shares = [
        outcome.steer(singular, dense_layer=layer, **options).best("dense").judged_share
        for layer in (1, 2, 3)
    ]
    assert steered.best("dense").judged_share == max(shares)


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
    decoder = torch.tensor(load_file(f"{save_sae(tmp_path)}/sae_weights.safetensors")["W_dec"])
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
