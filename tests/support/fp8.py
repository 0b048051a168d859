"""transformers as the judge of --quantize fp8, as it loads on a CPU and as it does on a GPU."""

import copy
import json
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.oracles import architectures
from tests.support.tensors import stored

FP8, SCALES = torch.float8_e4m3fn, "_scale_inv"


def save_in_blocks(model_type, class_name, folder):
    """Writes a small model of any architecture, of which most layers are made of whole blocks."""
    size = architectures.Size(2, 2, 2, head_dim=128, mlp=384, experts=4, expert_mlp=128)
    with patch.object(architectures, "MOST_PARAMETERS", 30_000_000), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        on_meta = architectures.tiny(model_type, class_name, size)
        config = copy.deepcopy(on_meta.config)
        text = config.get_text_config()
        for key in ("q_lora_rank", "kv_lora_rank"):
            if getattr(text, key, None):
                setattr(text, key, 128)
        if any("e_score_correction_bias" in name for name in on_meta.state_dict()):
            text.topk_method = "noaux_tc"  # As in the published configs. vLLM goes by it.
        torch.manual_seed(0)
        type(on_meta)(config).save_pretrained(folder)
    return type(on_meta)


def transformers_fp8(weight):
    """The codes and scales that transformers makes. Zeros fill up a partial block."""
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    made = finegrained_fp8.Fp8Quantize(quantizer).convert({"w": padded})
    return made["w"][..., :rows, :columns].contiguous(), made["w" + SCALES]


def by_element(scales, shape):
    return scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[
        ..., : shape[-2], : shape[-1]
    ]


def values_of(codes, scales):
    return codes.float() * by_element(scales, codes.shape)


def quantized_in(folder):
    return {name for name, tensor in stored(folder).items() if tensor.dtype == FP8}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_as_transformers_quantizes(folder, plain):
    """Each weight is as in `plain`, or has transformers' codes and scales. Names the latter."""
    ours, chosen = stored(folder), quantized_in(folder)
    expected = dict(plain)
    for name in chosen:
        expected[name], expected[name + SCALES] = transformers_fp8(plain[name])
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (ours[name], tensor))), name
    return chosen


def largest_error(folder, plain):
    ours, found = stored(folder), []
    for name in quantized_in(folder):
        errors = (values_of(ours[name], ours[name + SCALES]) - plain[name].float()).abs()
        shares = errors.double() / by_element(ours[name + SCALES].double() * 448, errors.shape)
        found.append((errors.max().item(), shares[errors == errors.max()].max().item(), name))
    absolute, relative, name = max(found)
    return {"absolute": absolute, "relative": pytest.approx(relative, rel=1e-6), "tensor": name}


def loaded(model_class, folder, **options):
    """The model in float32, and what transformers says of its keys."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, info = model_class.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
    return model, {key: sorted(names) for key, names in info.items() if names}


@contextmanager
def as_on_a_gpu():
    """transformers builds its FP8 layers, and plain arithmetic stands in for their kernel."""

    def multiply(inputs, weight, scales, block_size=None, bias=None, *_, **__):
        assert weight.dtype == FP8 and inputs.dtype == torch.float32
        return torch.nn.functional.linear(inputs, values_of(weight, scales), bias)

    with (
        patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        patch.object(finegrained_fp8, "fp8_linear", multiply),
        torch.no_grad(),
    ):
        yield


def logits_of(model):
    tokens = torch.arange(3, 19).reshape(2, 8)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=tokens, **more).logits


def assert_loads_both_ways(model_class, folder, source):
    """Returns the model with its weights dequantized, and the source's."""
    plain, remarks = loaded(model_class, source)
    wide, wide_remarks = loaded(model_class, folder)
    with as_on_a_gpu():
        narrow, narrow_remarks = loaded(model_class, folder, experts_implementation="eager")
    assert wide_remarks == narrow_remarks == remarks
    exact, state, values = plain.state_dict(), narrow.state_dict(), wide.state_dict()
    kinds = finegrained_fp8.FP8Linear | finegrained_fp8.FP8Experts
    replaced = {
        f"{module}.{name}"
        for module, own in narrow.named_modules()
        for name, tensor in own.named_parameters()
        if isinstance(own, kinds) and tensor.ndim > 1 and not name.endswith(SCALES)
    }
    assert replaced == {name for name, tensor in state.items() if tensor.dtype == FP8}
    count = sum(t.numel() for t in stored(folder).values() if t.dtype == FP8)
    assert count == sum(state[name].numel() for name in replaced)
    for name in replaced:
        assert state[name + SCALES].dtype == torch.float32
        assert torch.equal(values_of(state[name], state[name + SCALES]), values[name]), name
        assert (values[name] - exact[name]).abs().max() <= exact[name].abs().max() / 27, name
    for name in exact.keys() - replaced:
        for own in (state, values):
            assert torch.equal(own[name], exact[name]), name
    for name, experts in narrow.named_modules():
        if isinstance(experts, finegrained_fp8.FP8Experts) and experts.has_gate:
            gates = torch.linspace(-40, 40, 4 * experts.intermediate_dim).reshape(2, -1).roll(9)
            own = plain.get_submodule(name)
            torch.testing.assert_close(experts._apply_gate(gates), own._apply_gate(gates))
    return plain, wide, narrow


def assert_same_logits(plain, wide, narrow):
    exact, near = logits_of(plain), logits_of(wide)
    with as_on_a_gpu():
        assert (logits_of(narrow) - near).norm() < 1e-3 * near.norm()
    # Of a few tokens, a router may choose other experts.
    assert (near - exact).norm(dim=-1).median() < 0.2 * exact.norm(dim=-1).median()
