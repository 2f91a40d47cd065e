import jax
import numpy as np
import pytest

from gpt2_jax.models import adapter_parameters, add_lora, differences, has_adapter, merged, parameters, with_parameters
from gpt2_jax.models.lora import lora_targets
from gpt2_jax.quantize import QuantizationConfig, quantize
from tests.models import FAMILIES, tiny_model

TOKENS = np.arange(12)[None]
forward = jax.jit(lambda model: model(TOKENS))


def trained(model, **options):
    """With an adapter whose every number is random."""
    model, rng = add_lora(model, **{"rank": 2} | options), np.random.default_rng(0)
    values = {name: np.float32(0.1 * rng.standard_normal(x.shape)) for name, x in adapter_parameters(model).items()}
    return with_parameters(model, jax.device_put(values))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_adapter_changes_nothing_and_a_trained_one_merges(family):
    base = tiny_model(family, n_layer=1)
    new, tuned = add_lora(base, rank=2, alpha=6), trained(base, alpha=6)
    assert has_adapter(new) and not has_adapter(base) and adapter_parameters(new).keys() < parameters(new).keys()
    np.testing.assert_allclose(forward(new), forward(base), atol=1e-5)
    assert np.abs(forward(tuned) - forward(base)).max() > 0.1
    np.testing.assert_allclose(forward(merged(tuned)), forward(tuned), atol=1e-4)
    assert jax.tree.structure(merged(tuned)) == jax.tree.structure(base)


def test_an_update_reaches_only_its_own_rows_of_a_stacked_matrix():
    base = tiny_model("llama", n_layer=1)
    tuned = trained(base, alpha=6, targets=["k_proj"])
    (update,), expected = tuned.h[0].attn.c_attn.updates, np.array(base.h[0].attn.c_attn.weight[...])
    expected[128:192] += 3 * np.asarray(update.b[...]) @ np.asarray(update.a[...])
    np.testing.assert_allclose(merged(tuned).h[0].attn.c_attn.weight[...], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_an_adapter_over_quantised_weights_merges_into_floats(bits):
    tuned = trained(quantize(tiny_model(n_layer=1), QuantizationConfig.parse(f"int{bits}", None)), targets="c_attn")
    assert differences(merged(tuned)) == [] and QuantizationConfig.of(merged(tuned)) is None
    np.testing.assert_allclose(forward(merged(tuned)), forward(tuned), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "targets", "names"),
    [
        ("gpt2", ["c_proj"], ["attn.c_proj", "mlp.c_proj"]),
        ("gpt2", r"transformer\.h\.0\.mlp\..*", ["mlp.c_fc", "mlp.c_proj"]),
        ("llama", ["v_proj", "c_fc"], ["self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]),
    ],
)
def test_targets(family, targets, names):
    found = lora_targets(add_lora(tiny_model(family, n_layer=1), rank=1, targets=targets))
    assert [name.split(".", 3)[3] for name, target in found.items() if target.update] == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "lora_rank"),
        ({"alpha": -1}, "lora_alpha"),
        ({"targets": ["c_attn", "q_proj"]}, "'q_proj', which matches none of the blocks' matrices: attn.c_attn, "),
        ({"targets": "("}, "not a regular expression"),
        ({"targets": []}, "a list of names"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        add_lora(tiny_model(n_layer=1), **{"rank": 1} | options)
