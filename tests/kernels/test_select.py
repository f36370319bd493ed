"""Which config a GEMM gets: the one asked for, a table's, or the cost model's. Each of them is right."""

import itertools
import json
import random
from functools import partial

import pytest
import torch

from gemmexp_kernels import Recipe, gemm, grouped_gemm, grouped_wgrad, quantize, quantize_grouped, warm_up
from gemmexp_kernels.backends import hopper
from gemmexp_kernels.backends.hopper import cost_model
from gemmexp_kernels.backends.hopper.arguments import prefetch
from gemmexp_kernels.backends.hopper.config import SWIZZLE_GROUP
from gemmexp_kernels.formats import NAMED, RECIPES
from gemmexp_kernels.matmul import layer, plan, select, tables
from gemmexp_kernels.spec import FOLDED, FOR_16_BITS, SPARSE, Accumulate, GemmSpec, Linear, Problem

BLOCK, FP16, CPU = Recipe.named("fp8_block"), NAMED["fp16"], torch.device("cpu")
DENSE = GemmSpec("dense", BLOCK.x, BLOCK.w)


def cheapest(spec, problem, peak_gb_per_s=3352):
    gpu = cost_model.Gpu.with_peak(132, peak_gb_per_s)
    return min(hopper.candidates(spec), key=lambda config: cost_model.cost(config, problem, gpu)).kernel.tiling


def config_of(m=16, n=256, **options):
    with plan.recording() as plans:
        gemm(layer.unfilled(BLOCK.x, m, 512, device=CPU), layer.unfilled(BLOCK.w, n, 512, device=CPU), **options)
    return plans[0].id


def every_spec():
    for recipe, dtype in itertools.product(RECIPES.values(), (torch.bfloat16, torch.float16, torch.float32)):
        for groups, bias, n in itertools.product((None, 2), (False, True), (256, 255)):
            yield layer.forward(recipe, 64, n, 256, groups, dtype, bias)[0]
        if recipe.dy:
            yield layer.dgrad(recipe, 64, 256, 256, 2, dtype)[0]
            yield layer.wgrad(recipe, 64, 256, 256, 2, dtype)[0]
    yield GemmSpec("m_grouped", NAMED["bf16"], NAMED["int4/1x32/bf16"], packed=FOR_16_BITS)
    yield GemmSpec("dense", RECIPES["w4afp8"].x, RECIPES["w4afp8"].w, packed=FOR_16_BITS)
    yield GemmSpec("dense", RECIPES["w4afp8"].x, NAMED["e4m3/row/fp32"], packed=FOLDED)
    for epilogue in (Linear(), Accumulate()):
        yield GemmSpec("k_grouped", BLOCK.x, BLOCK.x, "fp32", epilogue)
    for schedule, element, a_t, b_t in itertools.product(SPARSE, ("fp16", "bf16"), (False, True), (False, True)):
        yield GemmSpec(schedule, NAMED[element], NAMED[element], element, a_transposed=a_t, b_transposed=b_t)


def test_few_tokens_swap_the_operands_and_few_tiles_split_k():
    def chosen(*sizes):
        return cheapest(DENSE, Problem(*sizes))

    assert chosen(8, 576, 7168).swapped and chosen(8, 576, 7168).split_k > 1
    assert chosen(8, 24576, 7168).split_k == 1
    assert chosen(128, 4096, 7168, 32).swapped
    assert chosen(4096, 4096, 7168, 32).spans[0] > 128 and not chosen(640, 4096, 1408).swapped
    large = chosen(65536, 2048, 7168, 8)
    assert not large.swapped and large.tile_m * large.tile_n >= 128 * 192


@pytest.mark.parametrize("problem", [Problem(16, 57344, 8192), Problem(32, 7168, 2048, 32)])
def test_few_fp8_tokens_are_promoted_in_turns_only_where_memory_is_fast(problem):
    assert cheapest(DENSE, problem, 3352).name == "64x16_swapped_2ctas"
    assert cheapest(DENSE, problem, 4814).name == "64x16_swapped_2ctas_in_turns"
    assert not cheapest(GemmSpec("dense", FP16, FP16), problem, 4814).in_turns


def test_a_single_wave_does_not_multicast_its_tokens():
    assert cheapest(DENSE, Problem(336, 5504, 4096)).name == "128x128"
    assert cheapest(DENSE, Problem(784, 7168, 8192)).name == "128x128_cluster1x2"


@pytest.mark.parametrize("n", [8192, 57344])
def test_int4_weights_that_fill_the_sms_are_not_split(n):
    int4 = RECIPES["s4s4"]
    assert cheapest(GemmSpec("dense", int4.x, int4.w), Problem(16, n, 8192)).split_k == 1


def test_tiles_suit_the_rows_that_the_groups_are_expected_to_have():
    assert cheapest(DENSE, Problem(4096, 4096, 7168, 32, expected_m=128)).swapped
    assert cheapest(DENSE, Problem(8, 2048, 7168, 32, expected_m=1)).split_k > 1
    assert cheapest(DENSE, Problem(8192, 2048, 7168, 32, expected_m=1)).split_k == 1


def test_sparse_tiles_pair_block_rows_where_two_would_overhang_and_are_narrow_for_a_short_k():
    odd, even, short = (
        cheapest(GemmSpec("dsd", FP16, FP16, "fp16"), Problem(32768, width, 3072, blocks=256 * row_blocks))
        for width, row_blocks in ((768, 24), (1024, 24), (1024, 1))
    )
    assert (odd.tile_n, odd.cluster_m) == (256, 2) and even.cluster == 2 and short.tile_n == 128


@pytest.mark.parametrize("m", [1, 16, 17, 40, 100, 113, 128, 129, 5000])
def test_the_prefetch_divides_exactly_and_stays_in_the_first_swizzle_group(m):
    kernel = select.candidates(DENSE)["hopper_64x16_swapped_2ctas"].config.kernel
    height = min(SWIZZLE_GROUP, -(-m // 16))
    for n in (64, 577, 2**20):
        ahead = prefetch(kernel, Problem(m, n, 512))
        assert min(8000, height * -(-n // 64)) <= ahead.clusters <= height * -(-n // 64)
        assert all(index * ahead.reciprocal_height >> 16 == index // height for index in range(ahead.clusters))
    assert prefetch(kernel, Problem(m, 64, 384)).clusters == 0


def test_no_two_kernels_share_a_name_nor_two_configs_of_a_spec_an_id():
    kernels = set()
    for spec in set(every_spec()):
        assert len(select.candidates(spec)) == sum(len(each.candidates(spec)) for each in select.BACKENDS.values())
        kernels |= {config.kernel for config in hopper.candidates(spec)}
    assert len({kernel.name for kernel in kernels}) == len(kernels) > 1000


def test_a_config_can_be_forced(launches):
    assert config_of(config="hopper_128x192") == "hopper_128x192" != config_of()
    assert (launches[0].kernel.tiling.tile_m, launches[0].kernel.tiling.tile_n) == (128, 192)
    for options, message in [
        ({"config": "hopper_1x1"}, r"no config 'hopper_1x1'; on cpu it has hopper_.*hopper_128x192"),
        ({"config": "hopper_128x192", "backend": "triton"}, "does not belong to backend 'triton'"),
        ({"config": "hopper_64x16_swapped_2ctas", "out_dtype": torch.float32}, "only 16-bit results"),
    ]:
        with pytest.raises(ValueError, match=message):
            config_of(**options)


def tune(config="hopper_128x192"):
    path = tables.users_file("Fake GPU")
    tables.write(path, "Fake GPU", {DENSE.kind: {"16x256x512": config}})
    plan.forget()
    return path


def test_a_table_decides_for_its_own_bucket_on_all_sms(launches):
    predicted = [config_of(m=17), config_of(n=512), config_of(sm_margin=4)]
    tune()
    assert config_of(m=1) == config_of(m=16) == "hopper_128x192" and "hopper_128x192" not in predicted
    assert [config_of(m=17), config_of(n=512), config_of(sm_margin=4)] == predicted
    assert config_of(config="hopper_128x128") == "hopper_128x128"


def test_beyond_32_tokens_a_dense_gemm_takes_the_entry_with_as_many_wgmmas(launches):
    entries = {"64x256x512": "hopper_128x192", "256x256x512": "hopper_128x144", "240x256x512": "hopper_128x256"}
    tables.write(tables.users_file("Fake GPU"), "Fake GPU", {DENSE.kind: entries})
    chosen = {m: config_of(m=m).removeprefix("hopper_") for m in (32, 33, 64, 65, 192, 193, 230, 256)}
    assert [chosen[m] for m in (33, 64, 193, 230, 256)] == ["128x192", "128x192", "128x144", "128x256", "128x144"]
    assert not {f"hopper_{chosen[m]}" for m in (32, 65, 192)} & set(entries.values())


def test_the_users_entries_lie_over_the_shipped_ones(launches, monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path)
    shipped = {DENSE.kind: {"16x256x512": "hopper_128x64", "32x256x512": "hopper_128x96"}}
    tables.write(tmp_path / "fake_gpu.json", "Fake GPU", shipped)
    tune()
    assert (config_of(m=16), config_of(m=32)) == ("hopper_128x192", "hopper_128x96")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:40], "cannot be read"),
        (lambda text: "", "cannot be read"),
        (lambda text: "[" * 100000, "cannot be read"),
        (lambda text: "[1]", "does not hold a tuning table"),
        (lambda text: text.replace('"hopper_128x192"', "[]"), "does not hold a tuning table"),
        (lambda text: text.replace("Fake GPU", "Other GPU"), "measured on 'Other GPU'"),
        (lambda text: text.replace(tables.sources_digest(), "0123"), "stale"),
        (lambda text: text.replace("128x192", "1x1"), "no config hopper_1x1"),
    ],
)
def test_a_damaged_or_stale_table_is_ignored_with_a_warning(launches, damage, message):
    predicted, path = config_of(), tune()
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert config_of() == predicted


@pytest.mark.parametrize("file", sorted(tables.SHIPPED.glob("*.json")), ids=lambda file: file.stem)
def test_the_shipped_tables_name_configs_that_exist(file):
    specs = {spec.kind: spec for spec in every_spec()}
    table = json.loads(file.read_bytes())
    assert tables.file_name(table["gpu"]) == file.name and sum(map(len, table["configs"].values())) > 100
    for kind, entries in table["configs"].items():
        assert set(entries.values()) <= select.candidates(specs[kind]).keys()


@pytest.mark.parametrize("groups", [None, 4])
def test_warm_up_builds_every_kernel_that_a_token_count_gets(launches, interpreter, monkeypatch, groups):
    from gemmexp_kernels.backends.hopper import launch

    warm_up("bf16", 1024, 2048, groups, max_m=700, device="cpu")
    built, format = launch.load.cache_info().misses, NAMED["bf16"]
    x, w = layer.unfilled(format, 700, 2048, device=CPU), layer.unfilled(format, groups or 1, 1024, 2048, device=CPU)
    for m in range(1, 701):
        grouped_gemm(x[:m], w, [m, 0, 0, 0]) if groups else gemm(x[:m], w[0])
    assert launch.load.cache_info().misses == built == len({each.kernel for each in launches}) > 2


def test_warm_up_names_bad_arguments():
    for arguments, message in [(("fp8", 8, 8), "fp8"), (("bf16", 0, 8), "n must be"), (("bf16", 8, 8, 0), "groups")]:
        with pytest.raises(ValueError, match=message):
            warm_up(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "groups"), [("fp8_block", None), ("fp8_block", 4), ("s4s4", None), ("nvfp4", 3)])
def test_after_warm_up_no_token_count_compiles(monkeypatch, name, groups):
    import triton

    from gemmexp_kernels.backends.hopper import function

    def refuse(*arguments, **keywords):
        raise AssertionError(f"compiled {arguments or keywords['repr']}")

    recipe, x = Recipe.named(name), torch.randn(600, 1408, device="cuda").bfloat16()
    w = quantize(torch.randn(*([groups] if groups else []), 1664, 1408, device="cuda"), recipe.w)
    warm_up(name, 1664, 1408, groups, max_m=600)
    monkeypatch.setattr(function, "cached_cubin", refuse)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", refuse)
    for m in range(1, 601):
        x_q = quantize(x[:m], recipe.x)
        y = grouped_gemm(x_q, w, [0] * (groups - 1) + [m]) if groups else gemm(x_q, w)
        assert y.shape == (m, 1664)


@pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("quarter", range(4))
@pytest.mark.parametrize("name", ["fp8_block", "fp8_rowwise", "fp8_tensor", "s8s8", "s8s4", "s4s4", "bf16"])
def test_every_config_is_right_on_ragged_groups_and_partial_tiles(target, assert_near, name, quarter):
    recipe, pick, draw = Recipe.named(name), random.Random(quarter), target.draw
    fast = {"fast_accumulation": name == "fp8_tensor"}
    for config in list(select.candidates(GemmSpec("dense", recipe.x, recipe.w, **fast)))[quarter::4]:
        splits = [pick.choice([0, 1, 17, 130, 700]) for _ in range(4)] + [77]
        n, k = pick.choice([584, 2120]), pick.choice([96, 1376])
        x, w = quantize(draw("x", sum(splits), k), recipe.x), quantize(draw("w", 5, n, k), recipe.w)
        bias = draw("bias", 5, n) * 30
        calls = [partial(grouped_gemm, x, w, splits, bias=bias)]
        # Long enough for every tiling to prefetch.
        for each in (w[0], quantize(draw("w", n, 4352), recipe.w)):
            for m in (3, 128, 200, 777):
                calls.append(partial(gemm, quantize(draw("x", m, each.shape[1]), recipe.x), each, bias=bias[0]))
        for call in calls:
            exact = call(out_dtype=torch.float32, backend="reference")
            assert_near(call(config=config, **fast), exact, 8e-3 if name == "fp8_tensor" else 4e-3)


@pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "bf16", "mxfp8"])
def test_every_config_of_the_weight_gradient_is_right(target, assert_near, name):
    recipe, splits = Recipe.named(name), [300, 0, 1, 129]
    dy, x = (quantize_grouped(target.draw(*each), recipe.x, splits)[1] for each in (("dy", 430, 584), ("x", 430, 712)))
    into = partial(grouped_wgrad, dy, x, splits)
    exact = into(torch.ones(4, 584, 712, device=target.device), backend="reference")
    for config in select.candidates(layer.wgrad(recipe, 430, 584, 712, 4, torch.float32)[0]):
        assert_near(into(torch.ones_like(exact), config=config), exact)
