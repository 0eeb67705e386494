import pytest
import torch

from probing.edit.edits import Edit, Editor
from probing.encoders.encoder import Site
from probing.progress import no_progress
from tests.support.embedding import encoder_for
from tests.support.models import save_tiny_model


@pytest.mark.parametrize("how", ["set", "add"])
@pytest.mark.parametrize(
    ("family", "projection"),
    [("llama", "model.layers.{}.mlp.down_proj"), ("opt", "model.decoder.layers.{}.fc2")],
)
def test_an_edit_of_two_layers_holds_while_a_model_generates_with_its_cache(
    family, projection, how, tmp_path
):
    folder = save_tiny_model(
        tmp_path, family, head="AutoModelForCausalLM", initializer_range=0.3, init_std=0.3, ffn_dim=64
    )
    held = encoder_for(folder).language_model(no_progress)
    editor = Editor(held.runner, [Site(1, "mlp"), Site(3, "mlp")])
    prompts, values = torch.tensor([[2, 5, 6], [2, 8, 9]]), torch.tensor([9.0, -7, 5])

    def scores(use_cache):
        options = {
            "max_new_tokens": 4,
            "min_new_tokens": 4,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        return torch.stack(held.model.generate(prompts, use_cache=use_cache, **options).logits)

    def by_hand(block, neurons, own):
        def hook(_module, inputs):
            inputs[0][..., neurons] += 0.5 * (own - inputs[0][..., neurons] * (how == "set"))

        return held.model.get_submodule(projection.format(block)).register_forward_pre_hook(hook)

    plain = scores(True)
    with held.runner.editing(editor.hooks(Edit(how, [64 + 3, 10, 64 + 20], values, 0.5))):
        edited = scores(True)
    with by_hand(0, [10], values[[1]]), by_hand(2, [3, 20], values[[0, 2]]):
        torch.testing.assert_close(edited, scores(False), atol=1e-4, rtol=1e-4)
    assert (edited - plain).abs().max() > 0.1
    with held.runner.editing(editor.hooks(Edit(how, [10], values[:1], 0.0))):
        assert torch.equal(scores(True), plain)
    assert torch.equal(scores(True), plain)
