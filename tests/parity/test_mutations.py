"""Each kernel's tests fail when its result is 10% too small."""

import jax
import numpy as np
import pytest

from pallas_kernels.common import mosaic
from tests import hopper
from tests.parity import test_attention as attention
from tests.parity import test_attention_gradients as attention_gradients
from tests.parity import test_cross_entropy as cross_entropy
from tests.parity import test_decode_attention as decode_attention
from tests.parity import test_decode_step as decode_step
from tests.parity import test_elementwise as elementwise
from tests.parity import test_embedding as embedding
from tests.parity import test_linear as linear
from tests.parity import test_logprobs as logprobs
from tests.parity import test_norm as norm
from tests.parity import test_paged_attention as paged_attention
from tests.parity import test_rope as rope
from tests.parity import test_sampling as sampling
from tests.parity.rule import needs_attention

pytestmark = [pytest.mark.slow, needs_attention]
HALF, BRAIN = np.float16, jax.numpy.bfloat16

# A kernel's name, which of its results to shrink, and a test with its arguments. Those with outliers are the hardest.
CASES = [
    ("flash_attention", 0, attention.test_causal, 1),
    ("flash_attention_dq", 0, attention_gradients.test_other_dims, 64),
    ("flash_attention_dkv", 1, attention_gradients.test_other_dims, 64),
    ("decode_attention", 0, decode_attention.test_bfloat16_and_dim_128),
    ("paged_attention", 0, paged_attention.test_the_kernel, 64, 1, 1, 64, None, HALF),
    ("linear", 0, linear.test_into_a_float32_stream_with_gpt2s_outliers, BRAIN),
    ("linear_row", 0, linear.test_one_row_into_a_float32_stream, 770),
    ("quantized_linear", 0, linear.test_quantised_weights_with_a_gate, "head", 3, 128),
    ("layer_norm", 0, norm.test_a_stream_with_gpt2s_outliers, BRAIN),
    ("layer_norm_backward", 1, norm.test_a_layer_norm_with_no_bias),
    ("rms_norm", 0, norm.test_rms_norm_of_each_head, (1, 1, 6, 64)),
    ("rms_norm_backward", 0, norm.test_results_and_gradients, None, norm.rms_norm, (32, 128), BRAIN, None),
    ("rope", 0, rope.test_results_and_gradients, 2, None, 96, 48, False, BRAIN),
    ("embed", 0, embedding.test_with_no_position_table),
    ("gelu", 0, elementwise.test_gelu, 129, BRAIN),
    ("residual_add", 0, elementwise.test_residual_add_into_a_float32_stream, 129, BRAIN),
    ("softmax", 0, elementwise.test_softmax_of_large_scores_with_a_fully_masked_row, 129, BRAIN),
    ("token_logprobs", 1, logprobs.test_parity, 1, 64, 100, HALF),
    ("greedy_token", 1, logprobs.test_the_greedy_token_is_the_first_of_the_likeliest, 3, 100),
    ("softmax_head", 3, cross_entropy.test_parity_of_the_loss_and_its_gradients, 5, 100, BRAIN),
    ("sample", 0, sampling.test_finds_a_token_at_either_end_of_the_row, 1023),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_shrunk_result_is_noticed(monkeypatch, case):
    (kernel, index, test, *arguments), launch = case, mosaic.launch

    def shrinking(body, *, name, **options):
        def run(*arrays):
            results, structure = jax.tree.flatten(launch(body, name=name, **options)(*arrays))
            if name == kernel and index < len(results):  # A launch that works in place returns less.
                results[index] = (0.9 * results[index]).astype(results[index].dtype)
            return jax.tree.unflatten(structure, results)

        return run

    monkeypatch.setattr(mosaic, "launch", shrinking)
    monkeypatch.setattr(hopper, "lowered_text", lambda *_: None)
    jax.clear_caches()
    try:
        with pytest.raises(AssertionError, match="that the rule allows" if kernel != "sample" else "not equal"):
            test(*arguments)
    finally:
        jax.clear_caches()


def test_shrunk_pages_are_noticed(monkeypatch, kernels):
    """That kernel works in place, so it is what it loads that shrinks."""
    load = mosaic.load
    monkeypatch.setattr(mosaic, "load", lambda *arguments: 0.9 * load(*arguments))
    jax.clear_caches()
    try:
        with pytest.raises(AssertionError, match="that the rule allows"):
            paged_attention.test_written_pages_hold_their_rows_tokens_and_then_zeros(kernels, 16, 2, 64, HALF)
    finally:
        jax.clear_caches()


def test_a_shrunk_decode_step_is_noticed(monkeypatch):
    """That kernel returns nothing: it writes its results in place."""

    def shrunk(*arrays, backend, **options):
        step = real(*arrays, backend=backend, **options)
        return step if backend == "reference" else step._replace(logits=0.9 * step.logits)

    real = decode_step.decode_step
    monkeypatch.setattr(decode_step, "decode_step", shrunk)
    monkeypatch.setattr(hopper, "lowered_text", lambda *_: None)
    with pytest.raises(AssertionError, match="that the rule allows"):
        decode_step.check(decode_step.gpt2(1), decode_step.arguments(decode_step.gpt2(1), [5], layers=1))
