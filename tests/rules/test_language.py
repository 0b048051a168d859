"""What the conformance cases leave out: Paddle's listed faults, rule files, and messages."""

import json

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp
from tests.support.tensors import assert_same

A, B = torch.arange(24.0).reshape(4, 6), torch.arange(24.0).reshape(4, 6) + 100
SOURCE = {"a": A, "b": B}
LAYERS = {"l.0.e.0.w": A, "l.0.e.1.w": B, "l.01.e.0.w": -A}


@pytest.fixture
def ruled(tmp_path):
    def results(statements, tensors=SOURCE, **options):
        save_file(tensors, tmp_path / "in.safetensors")
        return dict(reshard.open(tmp_path / "in.safetensors", rules=statements, **options).full())

    return results


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        (["a -> a", "a -> head"], {"a": A, "head": A, "b": B}),
        (["a -> g, u, fused_ffn"], {"g": A[:, :3], "u": A[:, 3:], "b": B}),
        (["a -> b"], {"b": A}),
        (["a^T -> x", "a -> y, dtype='float16'"], {"x": A.T, "y": A.half(), "b": B}),
        (["a -> x", "a -> _"], {"x": A, "b": B}),
        (["a -> x, _, axis=0"], {"x": A[:2], "b": B}),
        (["a -> t", "t -> _"], {"b": B}),
        (["a -> x", "a, b -> _"], {"x": A}),
        (
            ["a -> h, dtype='float16'", "b -> k, dtype='float16'", "h, k -> c, axis=0"],
            {"c": torch.cat([A, B]).half()},
        ),
        (["b -> a_transpose_tmp", "a^T -> x"], {"a_transpose_tmp": B, "x": A.T}),
        (
            ["a -> x, reshape='[2, 2, 6]'", "x -> x, permute='[1, 0, 2]'"],
            {"x": A.view(2, 2, 6).transpose(0, 1), "b": B},
        ),
        (["a, b -> f, fused_in_proj, axis=0"], {"f": torch.cat([A, B])}),
        (["a -> p[0:2], axis=1"], {"p_0": A[:, :3], "p_1": A[:, 3:], "b": B}),
        (["a -> 'odd-name/1'  # a comment", "", "# another"], {"odd-name/1": A, "b": B}),
        (["a,b -> x, axis=0x -> y"], {"y": torch.cat([A, B])}),
    ],
    ids=lambda value: "; ".join(value) if isinstance(value, list) else "",
)
def test_results(ruled, statements, expected):
    assert_same(ruled(statements), expected)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "l.$LAYER_ID.e.*.w^T -> m.$LAYER_ID, axis=0",
            {"m.0": torch.cat([A.T, B.T]), "m.01": -A.T},
        ),
        (
            "l.$LAYER_ID.e.$EXPERT_ID.w -> m.$EXPERT_ID.$LAYER_ID",
            {"m.0.0": A, "m.1.0": B, "m.0.01": -A},
        ),
        ("l.$LAYER_ID.e.0.w -> _", {"l.0.e.1.w": B}),
    ],
)
def test_placeholders_take_what_exists(ruled, statement, expected):
    assert_same(ruled([statement], LAYERS), expected)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["a^T, b -> c, axis=0"], r"\[6, 4\].*\[4, 6\]"),
        (["a -> x, permute='[0, 0]'"], "permut"),
        (["a -> x.$LAYER_ID"], "LAYER_ID"),
        (["a -> f, fused_qkv, num_heads=2, num_key_value_groups=2"], "fused_qkv"),
        (["a -> x, reshape='[5, 5]'"], r"\[5, 5\]"),
        (["a -> x, dtype='int8'"], "int8"),
    ],
)
def test_refusals(ruled, statements, message):
    with pytest.raises(reshard.Error, match=message):
        ruled(statements)


def test_an_error_points_at_the_typo(cli, tmp_path):
    save_file({"model.norm.weight": A}, tmp_path / "in.safetensors")
    (tmp_path / "r.aoa").write_text("# first\n\nmodel.nrom.weight -> x\n")
    command = "merge", tmp_path / "in.safetensors", tmp_path / "out", "--rules", tmp_path / "r.aoa"
    first, statement, carets = cli(*command, status=1).stderr.splitlines()
    assert "r.aoa:3:1" in first
    assert "Did you mean model.norm.weight?" in first
    assert statement[carets.index("^") : len(carets)] == "model.nrom.weight"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff# Größe\r\na^T\t->x \r\n\r\n".encode(),
        "a^T -> x\r\n".encode("utf-16"),
        "# Größe\na^T -> x".encode("latin-1"),
        json.dumps({"aoa_statements": ["a^T -> x"]}).encode("utf-8-sig"),
        json.dumps({"aoa_statements": ["x^T -> a"], "aoa_config_reverse": True}).encode(),
    ],
)
def test_files_as_people_save_them(ruled, tmp_path, content):
    (tmp_path / "rules").write_bytes(content)
    assert_same(ruled(tmp_path / "rules"), {"x": A.T, "b": B})


def test_idle_rules_share_one_warning_and_the_plan_folds_layers(cli, tmp_path):
    save_file(
        {f"l.{n}.{part}": A + n for n in range(30) for part in "gu"}, tmp_path / "in.safetensors"
    )
    idle = "".join(f"l.$LAYER_ID.absent{n} -> l.$LAYER_ID.x{n}\n" for n in range(40))
    (tmp_path / "r.aoa").write_text(idle + "l.$LAYER_ID.g, l.$LAYER_ID.u -> m.$LAYER_ID.f, axis=0")
    command = "merge", tmp_path / "in.safetensors", tmp_path / "out", "--rules", tmp_path / "r.aoa"
    result = cli(*command, "--dry-run")
    [warning] = result.stderr.splitlines()
    assert "40" in warning
    assert len(warning) < 400
    assert "m.{0..29}.f  <- l.{0..29}.g, l.{0..29}.u" in result.stdout
    assert not (tmp_path / "out").exists()
    cli(*command)
    cli("verify", *command[1:])
    assert "m.{0..29}.f" in cli("inspect", command[1], *command[3:]).stdout


def test_torchs_optimizer_state_follows_and_is_not_cast(tmp_path):
    state = {
        name: {"exp_avg": -t, "exp_avg_sq": t * t, "step": torch.tensor(5.0)}
        for name, t in SOURCE.items()
    }
    groups = [{"lr": 0.1, "params": ["a", "b"]}]
    dcp.save({"model": SOURCE, "optim": {"state": state, "param_groups": groups}}, tmp_path / "in")
    rules = ["a^T, b^T -> c, axis=0", "c -> c, dtype='bfloat16'"]
    reshard.convert(tmp_path / "in", tmp_path / "out", rules=rules, fsdp=2)
    tree, joined = dcp.tree_in(tmp_path / "out"), torch.cat([A.T, B.T])
    assert_same(tree["model"], {"c": joined.bfloat16()})
    moments = {"exp_avg": -joined, "exp_avg_sq": joined * joined, "step": torch.tensor(5.0)}
    assert_same(tree["optim"]["state"]["c"], moments)
    assert tree["optim"]["param_groups"] == [{"lr": 0.1, "params": ["c"]}]


def test_row_shards_do_not_count_as_tensor_ranks(tmp_path):
    save_file(SOURCE, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "rows", to="paddle", fsdp=2)
    results = reshard.open(tmp_path / "rows", rules=["a -> g, u, fused_ffn"])
    assert_same(dict(results.full()), {"g": A[:, :3], "u": A[:, 3:], "b": B})


def test_an_empty_file_gets_a_warning(ruled, tmp_path, caplog):
    (tmp_path / "rules").touch()
    assert_same(ruled(tmp_path / "rules"), SOURCE)
    assert "holds no rules" in caplog.text


@pytest.mark.parametrize("rule", ["a^T -> c", "a, b -> c, axis=0"])
def test_8_bit_moments_cannot_be_rearranged(cli, tmp_path, rule):
    state = {name: {"exp_avg": t.byte(), "exp_avg_sq": t.byte()} for name, t in SOURCE.items()}
    groups = [{"lr": 0.1, "params": ["a", "b"]}]
    dcp.save({"model": SOURCE, "optim": {"state": state, "param_groups": groups}}, tmp_path / "in")
    (tmp_path / "rules").write_text(rule)
    command = "convert", tmp_path / "in", tmp_path / "out", "--rules", tmp_path / "rules"
    error = cli(*command, status=1).stderr
    assert "uint8" in error and "--state model" in error
    assert not (tmp_path / "out").exists()
