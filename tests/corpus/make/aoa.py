"""Write the open AOA conformance cases: python aoa.py OUT_FOLDER (needs paddlepaddle 3.3.1, ml_dtypes, safetensors).

A case function gives the rules, the source tensors and a plain numpy reading of the result. What is saved as
expected comes from Paddle's AOAEngine, one destination shard at a time, and must equal that reading bit for bit.
"""

import json
import logging
import sys
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine, split_optimizer_state_key
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight, ShardedWeightDesc
from paddle.distributed.flex_checkpoint.dcp.utils import assign_sharded_slice
from safetensors.numpy import save_file

F32, F16, BF16 = np.dtype("float32"), np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
SLOTS = (".w_0", ".moment1_0", ".moment2_0")
cat = np.concatenate


def weave(parts, n, axis=1):
    """Cut each part into n blocks; lay out block 0 of every part, then block 1 of every part, and so on."""
    return cat(
        [
            block
            for row in zip(*(np.split(p, n, axis) for p in parts), strict=False)
            for block in row
        ],
        axis,
    )


class Values:
    """t(3, 4) is a new tensor; within a case no value of one dtype is handed out twice."""

    def __init__(self, name):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        halves = cat([np.arange(0x3400, 0x4400), np.arange(0xB400, 0xC400)]).astype("uint16")
        pools = {
            F32: np.unique(rng.standard_normal(9000).astype(F32)),
            F16: halves.view(F16),
            BF16: halves.view(BF16),
        }
        self.pools = {dtype: rng.permutation(pool) for dtype, pool in pools.items()}
        self.dtype = F32

    def __call__(self, *shape, dtype=None):
        dtype = dtype or self.dtype
        taken, self.pools[dtype] = np.split(self.pools[dtype], [int(np.prod(shape))])
        return taken.reshape(shape)


def pieces(key, array, shards):
    axis, n = shards.get(key, (0, 1))
    assert array.shape[axis] % n == 0
    step = array.shape[axis] // n
    local = tuple(step if d == axis else size for d, size in enumerate(array.shape))
    offsets = [
        tuple(rank * step if d == axis else 0 for d in range(array.ndim)) for rank in range(n)
    ]
    return [
        ShardedWeightDesc(key, local, array.shape, offset, array.dtype.name) for offset in offsets
    ]


def held_by_paddle(key, array, shape, offset):
    array = np.ascontiguousarray(array)
    tensor = paddle.to_tensor(
        array.view("uint16") if array.dtype == BF16 else array
    )  # uint16 means bfloat16 here
    return ShardedWeight(key, tensor, array.shape, shape, offset)


def engine(rules, meta, src, dst):
    config = {
        "aoa_statements": rules,
        "aoa_config_reverse": meta["reverse"],
        "enable_traceback": False,
    }

    def layout(tensors, shards):
        return {key: pieces(key, array, shards) for key, array in tensors.items()}

    return AOAEngine(
        config, layout(src, meta["src_shards"]), dst and layout(dst, meta["dst_shards"])
    )


def run_paddle(rules, meta, src, dst):
    """Only the names, shapes and dtypes of dst are used."""
    aoa, out = engine(rules, meta, src, dst), {}
    for key, like in dst.items():
        assert (
            aoa.output_vars[split_optimizer_state_key(key)[0]].shape == like.shape
            or "_pow_acc_" in key
        ), key
        shards = []
        for piece in pieces(key, like, meta["dst_shards"]):
            shard = held_by_paddle(
                key, np.zeros(piece.local_shape, like.dtype), like.shape, piece.global_offset
            )
            for m in aoa.find_shard_sources(piece):
                whole = src[m.source_slice.key]
                source = held_by_paddle(m.source_slice.key, whole, whole.shape, (0,) * whole.ndim)
                assign_sharded_slice(
                    m.source_slice, source, m.target_slice, shard, m.postprocess_list
                )
            shards.append(shard.local_tensor.numpy().view(like.dtype))
        out[key] = np.ascontiguousarray(cat(shards, meta["dst_shards"].get(key, (0, 1))[0]))
    return out


def write(
    out,
    name,
    rules,
    src,
    want=None,
    *,
    about,
    error=None,
    reverse=False,
    src_shards=None,
    dst_shards=None,
    export_names_differ=False,
):
    rules = [line.strip() for line in rules.splitlines() if line.strip()]
    meta = {
        "about": about,
        "reverse": reverse,
        "src_shards": src_shards or {},
        "dst_shards": dst_shards or {},
    }
    folder = Path(out) / name
    folder.mkdir(parents=True, exist_ok=True)
    if error:
        try:
            engine(rules, meta, src, None)
        except (AssertionError, IndexError, SyntaxError, ValueError) as refusal:
            print(name, "refused:", str(refusal)[:70])
        else:
            raise SystemExit(f"{name}: Paddle accepts it")
        meta["error"] = error
    else:
        assert set(meta["src_shards"]) <= set(src) and set(meta["dst_shards"]) <= set(want), name
        got = run_paddle(rules, meta, src, want)
        for key, array in want.items():
            assert got[key].tobytes() == array.tobytes(), (
                f"{name}: Paddle and numpy differ on {key}"
            )
        # Without a destination list Paddle picks the result names itself; they must be the expected ones.
        names = set(engine(rules, meta, src, None).output_vars)
        assert (names != {split_optimizer_state_key(k)[0] for k in want}) == export_names_differ, (
            name,
            names ^ set(want),
        )
        save_file(got, folder / "expected.safetensors")
    save_file(
        {key: np.ascontiguousarray(array) for key, array in src.items()}, folder / "src.safetensors"
    )
    (folder / "rules.aoa").write_text("\n".join(rules) + "\n")
    (folder / "case.json").write_text(json.dumps(meta) + "\n")
    assert sum(f.stat().st_size for f in folder.iterdir()) < 30_000, f"{name} is too large"


def write_all(out, cases):
    """A case function returns (rules, src, want) and optionally a dict of options; its docstring is the "about"."""
    logging.disable(logging.WARNING)
    for case in cases:
        name = case.__name__.replace("_", "-")
        rules, src, want, *options = case(Values(name))
        write(out, name, rules, src, want, about=case.__doc__, **(options[0] if options else {}))


CASES = []
case = CASES.append


# ---- nothing sharded ----


@case
def rename(t):
    """Renames with free spacing; keys that no rule mentions pass through, whatever their dtype."""
    emb, norm, kept = (
        t(5, 4),
        t(4, dtype=BF16),
        {"lm_head.weight": t(5, 4, dtype=F16), "position_ids": np.arange(7)},
    )
    rules = "model.embed_tokens.weight -> embedding.weight\nmodel.norm.weight->final_norm.weight"
    return (
        rules,
        {"model.embed_tokens.weight": emb, "model.norm.weight": norm, **kept},
        {"embedding.weight": emb, "final_norm.weight": norm, **kept},
    )


@case
def split(t):
    """Equal splits on the first, second and third axis."""
    qkv, mlp, conv = t(6, 4), t(3, 8), t(2, 3, 4)
    rules = """attn.qkv -> attn.q, attn.k, attn.v, axis=0
        mlp.up_gate -> mlp.gate, mlp.up, axis = 1
        conv -> conv.left, conv.right, axis=2"""
    return (
        rules,
        {"attn.qkv": qkv, "mlp.up_gate": mlp, "conv": conv},
        {
            "attn.q": qkv[:2],
            "attn.k": qkv[2:4],
            "attn.v": qkv[4:],
            "mlp.gate": mlp[:, :4],
            "mlp.up": mlp[:, 4:],
            "conv.left": conv[..., :2],
            "conv.right": conv[..., 2:],
        },
    )


@case
def concat(t):
    """Parts of unequal length, joined in the order written; one part is transposed first."""
    s = {"vocab.extra": t(2, 4), "vocab.base": t(5, 4), "a": t(3, 2), "b": t(5, 3), "c": t(3, 1)}
    rules = "vocab.base, vocab.extra -> vocab, axis=0\nc, b^T, a -> wide, axis=1"
    return (
        rules,
        s,
        {
            "vocab": cat([s["vocab.base"], s["vocab.extra"]]),
            "wide": cat([s["c"], s["b"].T, s["a"]], 1),
        },
    )


@case
def transpose(t):
    """^T reverses all axes: oblong, square under its own name, 3-D, and 1-D (no change)."""
    s = {"down": t(3, 5), "o_proj": t(4, 4), "cube": t(2, 3, 4), "bias": t(5)}
    rules = "down^T -> down_proj\no_proj^T -> o_proj\ncube^T -> cube\nbias^T -> b"
    return (
        rules,
        s,
        {
            "down_proj": s["down"].T,
            "o_proj": s["o_proj"].T,
            "cube": s["cube"].transpose(2, 1, 0),
            "b": s["bias"],
        },
    )


@case
def permute(t):
    """permute in both quote styles, one that is not its own inverse, the empty list, and after ^T."""
    s = {"experts": t(2, 3, 4), "patch": t(2, 3, 4, 5), "all": t(2, 3, 4), "both": t(2, 3, 4)}
    rules = """experts -> grouped, permute="[0, 2, 1]"
        patch -> patch, permute='[2,3,1,0]'
        all -> all, permute = "[]"
        both^T -> both, permute='[1, 2, 0]'"""
    return (
        rules,
        s,
        {
            "grouped": s["experts"].transpose(0, 2, 1),
            "patch": s["patch"].transpose(2, 3, 1, 0),
            "all": s["all"].T,
            "both": s["both"].T.transpose(1, 2, 0),
        },
    )


@case
def dtype(t):
    """Casts round to nearest, ties to even; a cast down and up again loses bits; the two-way spelling."""
    ties = np.array([0x3F808000, 0x3F818000, 0xBF828000, 0x3F828001], "uint32").view(F32)
    s = {
        "gate": t(3, 4, dtype=BF16),
        "w": cat([t(12), ties]),
        "h": t(2, 5),
        "trip": t(6),
        "pair": t(6, dtype=F16),
    }
    rules = """gate^T -> gate, dtype='float32'
        w -> w, dtype="bfloat16"
        h -> half, dtype='float16'
        trip -> low, dtype='bfloat16'
        low -> trip, dtype='float32'
        pair -> pair, src_dtype='float16',dst_dtype='bfloat16'"""
    return (
        rules,
        s,
        {
            "gate": s["gate"].T.astype(F32),
            "w": s["w"].astype(BF16),
            "half": s["h"].astype(F16),
            "trip": s["trip"].astype(BF16).astype(F32),
            "pair": s["pair"].astype(F32).astype(BF16),
        },
    )


@case
def add_remove(t):
    """'-> _' drops a key and tolerates an absent one; '_ ->' writes nothing."""
    s = {"embed.weight": t(5, 4), "lm_head.weight": t(5, 4)}
    return (
        "lm_head.weight -> _\nmtp.weight -> _\n_ -> rotary_emb.inv_freq",
        s,
        {"embed.weight": s["embed.weight"]},
    )


@case
def intermediates(t):
    """An unequal split made of equal pieces; a split that cuts across the seam of a concat of transposed parts."""
    x, a, b = t(8, 3), t(5, 2), t(1, 2)
    rules = """in_proj -> in_proj._p0, in_proj._p1, in_proj._p2, in_proj._p3, axis=0
        in_proj._p0 -> z
        in_proj._p1, in_proj._p2, in_proj._p3 -> xbc, axis=0
        a^T, b^T -> joined, axis=1
        joined -> left, right, axis=1
        right^T -> right"""
    return (
        rules,
        {"in_proj": x, "a": a, "b": b},
        {"z": x[:2], "xbc": x[2:], "left": a[:3].T, "right": cat([a[3:], b])},
    )


@case
def source_twice(t):
    """One source feeds three results, another stands twice in one concat."""
    e, k = t(5, 3), t(2, 3)
    rules = "embed -> embedding.weight\nembed^T -> lm_head.weight\nembed -> draft, dtype='float16'\nk, k -> k2, axis=0"
    return (
        rules,
        {"embed": e, "k": k},
        {"embedding.weight": e, "lm_head.weight": e.T, "draft": e.astype(F16), "k2": cat([k, k])},
    )


@case
def tied_same_name(t):
    """'x -> x' and then 'x -> y', the usual way to tie embeddings: both names are results."""
    e = t(5, 3)
    rules = "model.embed_tokens.weight -> model.embed_tokens.weight\nmodel.embed_tokens.weight -> lm_head.weight"
    return (
        rules,
        {"model.embed_tokens.weight": e},
        {"model.embed_tokens.weight": e, "lm_head.weight": e},
        {"export_names_differ": True},
    )


@case
def rebinding(t):
    """Statements run in order and a name means its latest value: a shift from the top down, a swap, a repeated ^T."""
    s = {"l.0.w": t(2, 3), "l.1.w": t(2, 3), "a": t(3), "b": t(3), "m": t(3, 3)}
    rules = "l.1.w -> l.2.w\nl.0.w -> l.1.w\na -> spare\nb -> a\nspare -> b\nm^T -> m\nm^T -> m"
    return (
        rules,
        s,
        {"l.1.w": s["l.0.w"], "l.2.w": s["l.1.w"], "a": s["b"], "b": s["a"], "m": s["m"]},
    )


@case
def star(t):
    """* lists the matching keys in numeric order (2 before 10, gaps allowed) and matches digits only."""
    s = {f"experts.{i}.w": t(2, 3) for i in (0, 1, 2, 7, 10, 11)}
    first, kept = t(1, 3), {"experts.shared.w": t(2, 3), "experts.3.w_scale": t(1)}
    return (
        "first, experts.*.w -> grouped, axis=0",
        {"first": first, **s, **kept},
        {"grouped": cat([first, *s.values()]), **kept},
    )


@case
def array(t):
    """name[a:b] stands for name_a up to name_(b-1), on either side."""
    w, s = t(2, 12), {f"part_{i}": t(2, 3) for i in range(4)}
    rules = (
        "part[1:4] -> tail, axis=0\nw -> head[0:6], axis=1\nhead[4:6], head[0:3] -> moved, axis=1"
    )
    return (
        rules,
        {"w": w, **s},
        {
            "part_0": s["part_0"],
            "tail": cat(list(s.values())[1:]),
            "head_3": w[:, 6:8],
            "moved": cat([w[:, 8:], w[:, :6]], 1),
        },
    )


@case
def layer_id(t):
    """$LAYER_ID takes the ids found in the source, matches whole keys only, and may match nothing."""
    w = {i: t(2, 3) for i in (0, 1, 5, 12)}
    kept = {
        "vision.layers.0.fc.weight": t(2, 3),
        "layers.0.fc.weight_scale": t(1),
        "layers.last.fc.weight": t(2, 3),
    }
    rules = "layers.$LAYER_ID.fc.weight^T -> blocks.$LAYER_ID.linear.weight\nlayers.$LAYER_ID.fc.bias -> blocks.$LAYER_ID.linear.bias"
    return (
        rules,
        {**{f"layers.{i}.fc.weight": x for i, x in w.items()}, **kept},
        {**{f"blocks.{i}.linear.weight": x.T for i, x in w.items()}, **kept},
    )


@case
def expert_id(t):
    """$LAYER_ID with $EXPERT_ID; layer 0 is dense; $EXPERT_ID alone under a literal layer."""
    src, want = {}, {}
    for i, e in np.ndindex(2, 3):
        p = f"layers.{i + 1}.experts.{e}."
        src |= {p + "gate": t(4, 3), p + "up": t(4, 3), p + "down": t(3, 4)}
        want |= {
            p + "up_gate": cat([src[p + "gate"].T, src[p + "up"].T], 1),
            p + "down": src[p + "down"].T if i else src[p + "down"],
        }
    src["layers.0.gate"] = want["layers.0.gate"] = t(4, 3)
    p = "layers.$LAYER_ID.experts.$EXPERT_ID."
    return (
        f"{p}gate^T, {p}up^T -> {p}up_gate, axis=1\nlayers.2.experts.$EXPERT_ID.down^T -> layers.2.experts.$EXPERT_ID.down",
        src,
        want,
    )


@case
def layer_id_offset(t):
    """$LAYER_ID_OFFSET is n left of the arrow and n-1 right of it."""
    ids = (1, 2, 3, 10)
    s = {f"l.{i}.{x}": t(2, 2) for i in ids for x in "wab"}
    rules = """l.$LAYER_ID_OFFSET.w -> l.$LAYER_ID_OFFSET.w
        l.$LAYER_ID_OFFSET.a, l.$LAYER_ID_OFFSET.b -> l.$LAYER_ID_OFFSET.ab, axis=1"""
    return (
        rules,
        s,
        {
            **{f"l.{i - 1}.w": s[f"l.{i}.w"] for i in ids},
            **{f"l.{i - 1}.ab": cat([s[f"l.{i}.a"], s[f"l.{i}.b"]], 1) for i in ids},
        },
    )


def qkv_parts(t, heads, groups, *rows):
    """q, k, v with head size 2, heads along the last axis."""
    return t(*rows, 2 * heads), t(*rows, 2 * groups), t(*rows, 2 * groups)


@case
def qkv_merge(t):
    """fused_qkv with 6 query and 2 key/value heads: transposed weights, and biases on axis 0."""
    w, b = qkv_parts(t, 6, 2, 5), qkv_parts(t, 6, 2)
    rules = """q.weight^T, k.weight^T, v.weight^T -> qkv.weight, fused_qkv, num_heads=6, num_key_value_groups=2
        q.bias, k.bias, v.bias -> qkv.bias, fused_qkv, num_heads=6, num_key_value_groups=2, axis=0"""
    src = {
        **{f"{n}.weight": x.T for n, x in zip("qkv", w, strict=False)},
        **{f"{n}.bias": x for n, x in zip("qkv", b, strict=False)},
    }
    return rules, src, {"qkv.weight": weave(w, 2), "qkv.bias": weave(b, 2, 0)}


@case
def qkv_split(t):
    """fused_qkv taken apart and transposed in place: 12 query heads in 3 groups, then 2 in a single group."""
    layers = [(qkv_parts(t, 12, 3, 3), 12, 3), (qkv_parts(t, 2, 1, 3), 2, 1)]
    rules, src, want = "", {}, {}
    for i, (w, heads, groups) in enumerate(layers):
        rules += f"l.{i}.qkv -> l.{i}.q, l.{i}.k, l.{i}.v , fused_qkv, num_heads={heads}, num_key_value_groups = {groups}\n"
        rules += "".join(f"l.{i}.{n}^T -> l.{i}.{n}\n" for n in "qkv")
        src[f"l.{i}.qkv"] = weave(w, groups)
        want |= {f"l.{i}.{n}": x.T for n, x in zip("qkv", w, strict=False)}
    return rules, src, want


@case
def qkv_old(t):
    """On one shard fused_qkv_old is all of q, all of k, all of v; its three forms."""
    a, b, c = (qkv_parts(t, 4, 2, 3) for _ in range(3))
    heads = "fused_qkv_old, num_heads=4, num_key_value_groups=2"
    rules = f"a.q, a.k, a.v -> a.qkv, {heads}\nb.qkv -> b.q, b.k, b.v, {heads}\nc.qkv^T -> c.qkv, {heads}, axis=1"
    return (
        rules,
        {
            **dict(zip(("a.q", "a.k", "a.v"), a, strict=False)),
            "b.qkv": cat(b, 1),
            "c.qkv": cat(c, 1).T,
        },
        {
            "a.qkv": cat(a, 1),
            **dict(zip(("b.q", "b.k", "b.v"), b, strict=False)),
            "c.qkv": cat(c, 1),
        },
    )


@case
def ffn_merge(t):
    """On one shard fused_ffn is the first name, then the second; the axis defaults to 1."""
    s = {"gate.weight": t(6, 4), "up.weight": t(6, 4), "gate.bias": t(6), "up.bias": t(6)}
    rules = "gate.weight^T, up.weight^T -> up_gate.weight, fused_ffn\ngate.bias, up.bias -> up_gate.bias, fused_ffn, axis=0"
    return (
        rules,
        s,
        {
            "up_gate.weight": cat([s["gate.weight"].T, s["up.weight"].T], 1),
            "up_gate.bias": cat([s["gate.bias"], s["up.bias"]]),
        },
    )


@case
def ffn_split(t):
    """fused_ffn taken apart on one shard; no temporary name may show up in the result."""
    w, b = t(4, 12), t(12)
    rules = "up_gate.weight -> gate.weight, up.weight, fused_ffn\nup_gate.bias -> gate.bias, up.bias, axis=0, fused_ffn"
    return (
        rules,
        {"up_gate.weight": w, "up_gate.bias": b},
        {"gate.weight": w[:, :6], "up.weight": w[:, 6:], "gate.bias": b[:6], "up.bias": b[6:]},
        {"export_names_differ": True},
    )


@case
def reverse_primitives(t):
    """Rules run last to first and right to left: inverse permutation, cast to src_dtype, add and remove swap."""
    s = {
        "p": t(3, 4, 2),
        "ab": t(3, 8),
        "x": t(2, 3),
        "y": t(2, 3),
        "router": t(4, 3),
        "inv_freq": t(2),
    }
    rules = """cube -> p, permute='[1, 2, 0]'
        a^T, b^T -> ab, axis=1
        whole^T -> turned
        turned -> x, y, axis=0
        gate^T -> router, src_dtype='bfloat16', dst_dtype='float32'
        _ -> inv_freq
        unused -> _"""
    return (
        rules,
        s,
        {
            "cube": s["p"].transpose(2, 0, 1),
            "a": s["ab"][:, :4].T,
            "b": s["ab"][:, 4:].T,
            "whole": cat([s["x"], s["y"]]).T,
            "gate": s["router"].T.astype(BF16),
        },
        {"reverse": True},
    )


@case
def reverse_fused(t):
    """Import rules reversed; $LAYER_ID takes its ids from the names on the right."""
    hf, pd, src, want = "hf.$LAYER_ID.", "pd.$LAYER_ID.", {}, {}
    rules = f"""{hf}q^T, {hf}k^T, {hf}v^T -> {pd}qkv, fused_qkv, num_heads=4, num_key_value_groups=2
        {hf}gate^T, {hf}up^T -> {pd}up_gate, fused_ffn"""
    for i in range(2):
        w, f = qkv_parts(t, 4, 2, 3), (t(3, 5), t(3, 5))
        src |= {f"pd.{i}.qkv": weave(w, 2), f"pd.{i}.up_gate": cat(f, 1)}
        want |= {
            f"hf.{i}.{n}": x.T for n, x in zip(("q", "k", "v", "gate", "up"), w + f, strict=False)
        }
    return rules, src, want, {"reverse": True}


@case
def optimizer_state(t):
    """Rules name the weight only; master weight and moments follow in their own dtype, beta powers are copied."""
    src, want = {}, {}
    for slot in ("", *SLOTS):
        t.dtype = F32 if slot else BF16
        g, u, kv, norm, dropped = t(4, 3), t(4, 3), t(4, 3), t(3), t(2)
        src |= {
            "gate" + slot: g,
            "up" + slot: u,
            "kv" + slot: kv,
            "norm" + slot: norm,
            "head" + slot: dropped,
        }
        want |= {
            "up_gate" + slot: cat([g.T, u.T], 1),
            "k" + slot: kv[:2],
            "v" + slot: kv[2:],
            "norm" + slot: norm,
        }
    for slot in (".beta1_pow_acc_0", ".beta2_pow_acc_0"):
        mlp, kv, norm = t(1), t(1), t(1)
        src |= {
            "gate" + slot: mlp,
            "up" + slot: mlp,
            "kv" + slot: kv,
            "norm" + slot: norm,
            "head" + slot: t(1),
        }
        want |= {"up_gate" + slot: mlp, "k" + slot: kv, "v" + slot: kv, "norm" + slot: norm}
    return "gate^T, up^T -> up_gate, fused_ffn\nkv -> k, v, axis=0\nhead -> _", src, want


# ---- sharded ----


def shards(src=None, dst=None, **more):
    return {"src_shards": src, "dst_shards": dst, **more}


@case
def tp_primitives(t):
    """Shard counts and axes do not change what rename, ^T and dtype give."""
    s = {"a": t(4, 6), "b": t(4, 6), "kept": t(6, 4)}
    return (
        "a -> x\nb^T -> y, dtype='bfloat16'",
        s,
        {"x": s["a"], "y": s["b"].T.astype(BF16), "kept": s["kept"]},
        shards(
            {"a": [0, 2], "b": [1, 3], "kept": [0, 3]}, {"x": [1, 3], "y": [0, 2], "kept": [1, 4]}
        ),
    )


@case
def tp_concat_split(t):
    """A plain concat or split does not interleave by rank; shard borders fall inside the parts."""
    s = {"gate": t(3, 6), "up": t(3, 6), "qkv": t(12, 2)}
    want = {
        "up_gate": cat([s["gate"], s["up"]], 1),
        **dict(zip("qkv", np.split(s["qkv"], 3), strict=False)),
    }
    return (
        "gate, up -> up_gate, axis=1\nqkv -> q, k, v, axis=0",
        s,
        want,
        shards(
            {"gate": [1, 2], "up": [1, 2], "qkv": [0, 4]},
            {"up_gate": [1, 3], "q": [0, 2], "k": [0, 2], "v": [1, 2]},
        ),
    )


@case
def tp_qkv(t):
    """fused_qkv ignores shard counts: 4 groups, merged for 2 ranks and split from 2 ranks."""
    a, b = qkv_parts(t, 8, 4, 3), qkv_parts(t, 8, 4, 3)
    heads = "fused_qkv, num_heads=8, num_key_value_groups=4"
    return (
        f"a.q, a.k, a.v -> a.qkv, {heads}\nb.qkv -> b.q, b.k, b.v, {heads}",
        {**dict(zip(("a.q", "a.k", "a.v"), a, strict=False)), "b.qkv": weave(b, 4)},
        {"a.qkv": weave(a, 4), **dict(zip(("b.q", "b.k", "b.v"), b, strict=False))},
        shards({"b.qkv": [1, 2]}, {"a.qkv": [1, 2], "b.q": [1, 4]}),
    )


@case
def tp_qkv_old_2_to_4(t):
    """fused_qkv_old from 2 ranks to 4, weight and bias."""
    w, b = qkv_parts(t, 8, 4, 3), qkv_parts(t, 8, 4)
    heads = "fused_qkv_old, num_heads=8, num_key_value_groups=4"
    return (
        f"qkv.weight -> qkv.weight, {heads}\nqkv.bias -> qkv.bias, {heads}, axis=0",
        {"qkv.weight": weave(w, 2), "qkv.bias": weave(b, 2, 0)},
        {"qkv.weight": weave(w, 4), "qkv.bias": weave(b, 4, 0)},
        shards(
            {"qkv.weight": [1, 2], "qkv.bias": [0, 2]}, {"qkv.weight": [1, 4], "qkv.bias": [0, 4]}
        ),
    )


@case
def tp_qkv_old_split(t):
    """fused_qkv_old on 3 ranks, two groups a rank, taken apart."""
    w = qkv_parts(t, 12, 6, 2)
    return (
        "qkv -> q, k, v, fused_qkv_old, num_heads=12, num_key_value_groups=6",
        {"qkv": weave(w, 3)},
        dict(zip("qkv", w, strict=False)),
        shards({"qkv": [1, 3]}),
    )


@case
def tp_qkv_old_merge(t):
    """q, k, v fused for 2 ranks; how the parts were sharded does not matter."""
    w = qkv_parts(t, 8, 4, 3)
    return (
        "q^T, k^T, v^T -> qkv, fused_qkv_old, num_heads=8, num_key_value_groups=4",
        {n: x.T for n, x in zip("qkv", w, strict=False)},
        {"qkv": weave(w, 2)},
        shards({n: [0, 4] for n in "qkv"}, {"qkv": [1, 2]}),
    )


@case
def tp_ffn_4_to_2_optimizer(t):
    """fused_ffn from 4 ranks to 2; the optimizer state is reordered with its weight."""
    parts = {
        "up_gate" + slot: [t(3, 8, dtype=F32 if slot else BF16) for _ in range(2)]
        for slot in ("", *SLOTS)
    }
    return (
        "up_gate -> up_gate, fused_ffn",
        {k: weave(p, 4) for k, p in parts.items()},
        {k: weave(p, 2) for k, p in parts.items()},
        shards({k: [1, 4] for k in parts}, {k: [1, 2] for k in parts}),
    )


@case
def tp_ffn_2_to_3(t):
    """fused_ffn between shard counts that do not divide each other; another key goes from 2 ranks to 1."""
    a, b = (t(2, 12), t(2, 12)), (t(6), t(6))
    return (
        "w -> w, fused_ffn\nbias -> b, fused_ffn, axis=0",
        {"w": weave(a, 2), "bias": weave(b, 2, 0)},
        {"w": weave(a, 3), "b": cat(b)},
        shards({"w": [1, 2], "bias": [0, 2]}, {"w": [1, 3]}),
    )


@case
def tp_ffn_merge(t):
    """gate and up fused per layer; each key has a shard count of its own."""
    s = {f"l.{i}.{n}": t(8, 3) for i in range(3) for n in ("gate", "up")}
    want = {
        f"l.{i}.up_gate": weave([s[f"l.{i}.gate"].T, s[f"l.{i}.up"].T], n)
        for i, n in enumerate((4, 2, 1))
    }
    return (
        "l.$LAYER_ID.gate^T, l.$LAYER_ID.up^T -> l.$LAYER_ID.up_gate, fused_ffn",
        s,
        want,
        shards(None, {"l.0.up_gate": [1, 4], "l.1.up_gate": [1, 2]}),
    )


@case
def tp_ffn_split(t):
    """fused_ffn on 4 ranks taken apart; how the parts get sharded does not matter."""
    gate, up = t(3, 8), t(3, 8)
    return (
        "up_gate -> gate, up, fused_ffn\ngate^T -> gate\nup^T -> up",
        {"up_gate": weave([gate, up], 4)},
        {"gate": gate.T, "up": up.T},
        shards({"up_gate": [1, 4]}, {"gate": [0, 2], "up": [0, 2]}),
    )


@case
def tp_chain(t):
    """The fused names are intermediates; shard counts come from the stored keys at both ends of the chain."""
    parts = t(3, 8), t(3, 8)
    rules = "fc1^T -> turned\nturned -> woven, fused_ffn\nwoven -> cast, dtype='float16'\ncast -> up_gate"
    return (
        rules,
        {"fc1": weave(parts, 2).T},
        {"up_gate": weave(parts, 4).astype(F16)},
        shards({"fc1": [0, 2]}, {"up_gate": [1, 4]}),
    )


@case
def tp_reverse(t):
    """One-to-one fused rules reversed: src_shards describes the stored keys, which stand on the right."""
    f, w = (t(2, 8), t(2, 8)), qkv_parts(t, 8, 4, 2)
    rules = "old.mlp -> new.mlp, fused_ffn\nold.qkv -> new.qkv, fused_qkv_old, num_heads=8, num_key_value_groups=4"
    return (
        rules,
        {"new.mlp": weave(f, 4), "new.qkv": weave(w, 4)},
        {"old.mlp": weave(f, 2), "old.qkv": weave(w, 2)},
        shards(
            {"new.mlp": [1, 4], "new.qkv": [1, 4]},
            {"old.mlp": [1, 2], "old.qkv": [1, 2]},
            reverse=True,
        ),
    )


# ---- to be refused: name, rules, source shapes, why ----

REFUSED = [
    (
        "unknown-name",
        "a -> x\nb -> y",
        {"a": (2, 3)},
        "b is neither a source key nor assigned earlier",
    ),
    ("no-arrow", "a -> x\nb y", {"a": (2, 3), "b": (2, 3)}, "line 2 has no arrow"),
    (
        "uneven-split",
        "w -> a, b, axis=1",
        {"w": (4, 5)},
        "5 columns do not split into 2 equal parts",
    ),
    (
        "many-to-many",
        "a, b -> x, y, axis=0",
        {"a": (2, 3), "b": (2, 3)},
        "several names on both sides",
    ),
    ("no-axis", "a, b -> x", {"a": (2, 3), "b": (2, 3)}, "a concat needs axis"),
    ("transpose-on-right", "a -> x^T", {"a": (2, 3)}, "^T may stand only left of the arrow"),
    (
        "mixed-dtypes",
        "a, half -> x, axis=0",
        {"a": (2, 3), "half": (2, 3)},
        "a concat of float32 and float16 without a cast",
    ),
    ("unknown-attribute", "a -> x, colour='red'", {"a": (2, 3)}, "colour is not an attribute"),
    (
        "heads-not-divisible",
        "q, k, v -> qkv, fused_qkv, num_heads=6, num_key_value_groups=4",
        {"q": (2, 12), "k": (2, 8), "v": (2, 8)},
        "num_heads is not a multiple of num_key_value_groups",
    ),
    (
        "bias-default-axis",
        "q, k, v -> qkv, fused_qkv, num_heads=4, num_key_value_groups=2",
        {"q": (8,), "k": (4,), "v": (4,)},
        "the default axis 1 does not exist in a 1-D tensor",
    ),
    (
        "placeholder-missing",
        "l.$LAYER_ID.w -> w",
        {"l.0.w": (2, 3), "l.1.w": (2, 3)},
        "every layer would be written to the one name w",
    ),
    (
        "reverse-one-way-cast",
        "a -> x, dtype='float32'",
        {"x": (2, 3)},
        "dtype= cannot be reversed; src_dtype and dst_dtype are needed",
    ),
]

if __name__ == "__main__":
    write_all(sys.argv[1], CASES)
    for name, rules, shapes, why in REFUSED:
        t = Values(name)
        src = {key: t(*shape, dtype=F16 if key == "half" else F32) for key, shape in shapes.items()}
        write(
            sys.argv[1],
            "refuse-" + name,
            rules,
            src,
            about="Must be refused.",
            error=why,
            reverse=name.startswith("reverse"),
        )
