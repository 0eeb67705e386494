"""Every engine against the from-the-definition probe."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from probing import select_dimensions
from probing.probe.gaussian import gaussians
from probing.probe.gaussian.conditional import Conditional
from probing.probe.gaussian.model import GaussianModel, LossBounds
from probing.probe.selection import splits_from_arrays
from probing.schema.probe_request import ProbeOptions
from tests.support import reference_probe as reference
from tests.support.reference_probe import random_problem

pytestmark = pytest.mark.filterwarnings("ignore:NMI is negative")

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
ENGINES = [
    pytest.param({"engine": "numba", "device": "cpu"}, id="numba"),
    pytest.param({"engine": "torch", "device": "cpu"}, id="torch"),
    pytest.param({"engine": "torch", "device": "cuda"}, id="torch-cuda", marks=pytest.mark.cuda),
    pytest.param({"engine": "triton", "device": "cuda"}, id="triton-cuda", marks=pytest.mark.cuda),
]


@pytest.fixture(params=[{"engine": "triton", "device": "cpu"}] if INTERPRETED else ENGINES)
def engine(request):
    return request.param


def kernel_of(engine):
    return import_module(f"probing.probe.gaussian.{engine}_kernel").sweep


def assert_matches_reference(problem, engine, k=5, **options):
    dimensions, nmi, accuracy = reference.probe(*problem, k, **options)
    selection = select_dimensions(*problem, k=k, **options, **engine)
    assert selection.dimensions == dimensions
    np.testing.assert_allclose(selection.curves.nmi, nmi, rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(selection.curves.accuracy, accuracy)
    return selection


@pytest.mark.parametrize("estimator", ["map", "mle"])
@pytest.mark.parametrize(("seed", "values", "diagonal"), [(0, 2, False), (1, 3, False), (2, 5, True)])
def test_random_problems(engine, estimator, seed, values, diagonal):
    assert_matches_reference(
        random_problem(seed, values=values), engine, estimator=estimator, diagonal=diagonal
    )


@pytest.mark.parametrize("criterion", ["accuracy", "mi"])
@pytest.mark.parametrize("seed", [3, 4])
def test_criteria(engine, criterion, seed):
    assert_matches_reference(random_problem(seed), engine, estimator="map", criterion=criterion)


def test_the_prior_can_be_overridden(engine):
    assert_matches_reference(random_problem(5), engine, estimator="map", prior_dof=90)


def test_constant_and_duplicate_dimensions(engine):
    problem = random_problem(6)
    best = reference.probe(*problem, 1, "map")[0][0]
    for vectors, _ in problem:
        vectors[:, [2, 11]] = vectors[:, [best]]
    problem[0][0][:, 0] = 0.1
    selection = assert_matches_reference(problem, engine, k=11, estimator="map")
    assert selection.dimensions[0] == min(best, 2)
    assert selection.constant_dimensions == 1


def test_fewer_examples_than_dimensions(engine):
    assert_matches_reference(random_problem(7, width=37, sizes=(14, 30, 30)), engine, k=7, estimator="map")


def test_odds_beyond_float32(engine):
    problem = random_problem(8, separation=4)
    # Confident mistakes, whose odds the CPU kernel has to cap.
    problem[1][1][:10] = (problem[1][1][:10] + 1) % 3
    assert_matches_reference(problem, engine, k=8, estimator="map")


def test_scale_and_offset_of_a_dimension_change_nothing(engine):
    problem = random_problem(9)
    scales = 10.0 ** np.arange(-30, 30, 5)
    moved = [((vectors.astype(np.float64) + 1e5) * scales, labels) for vectors, labels in problem]
    plain, scaled = (select_dimensions(*p, k=6, estimator="map", **engine) for p in (problem, moved))
    assert scaled.dimensions == plain.dimensions
    np.testing.assert_allclose(scaled.curves.nmi, plain.curves.nmi, atol=1e-7)


def test_many_small_blocks(engine, monkeypatch):
    monkeypatch.setattr(gaussians, "_BLOCK_CELLS", {"cpu": 1, "cuda": 1})
    problem = random_problem(10, separation=0.4)
    whole = select_dimensions(*problem, k=1, estimator="map", **engine)
    monkeypatch.setattr(gaussians, "_PANEL", 5)
    assert assert_matches_reference(problem, engine, estimator="map").full_accuracy == whole.full_accuracy < 1


@pytest.mark.parametrize("kept_tokens", [0, 25, 1000])
@pytest.mark.parametrize("count_mistakes", [False, True])
def test_a_kernel_estimates_every_candidates_loss(engine, kept_tokens, count_mistakes):
    """Exact rescoring would hide a kernel that merely underestimates, so look at its own output."""
    if engine["engine"] == "torch":
        engine = {**engine, "engine": "numba" if engine["device"] == "cpu" else "triton"}
    splits = splits_from_arrays(*random_problem(11, width=141, sizes=(400, 70, 20)))
    repeated = splits.dev.take(np.repeat(np.arange(70), 1 + np.arange(70) % 3))
    device = torch.device(engine["device"])
    model = GaussianModel(
        splits.train, repeated, list(range(3)), ProbeOptions(estimator="map", device=device.type)
    )
    state = Conditional(model.gaussians, model.dev, steps=3)
    bounds = LossBounds(state, kernel_of(engine["engine"]), budget=kept_tokens * 4 * 3 * 141)
    for dimension in range(3):
        candidates = torch.arange(dimension, 141, device=device)
        estimates, exact = bounds.losses(count_mistakes)[dimension:], state.losses(candidates, count_mistakes)
        if count_mistakes:
            assert (estimates <= exact).all()
            assert (estimates == exact).double().mean() > 0.85
        else:
            torch.testing.assert_close(estimates, exact, rtol=2e-6, atol=0)
        state.add(dimension)


@pytest.mark.parametrize("kept_tokens", [0, 1000])
def test_values_that_the_cpu_kernel_leaves_out_lower_its_estimate_and_then_catch_up(kept_tokens):
    splits = splits_from_arrays(*random_problem(13, values=4, width=141, sizes=(600, 200, 20)))
    repeated = splits.dev.take(np.repeat(np.arange(200), 1 + np.arange(200) % 3))
    device = torch.device("cpu")
    model = GaussianModel(
        splits.train, repeated, list(range(4)), ProbeOptions(estimator="map", device=device.type)
    )
    state = Conditional(model.gaussians, model.dev, steps=8)
    bounds = LossBounds(state, kernel_of("numba"), budget=kept_tokens * 4 * 4 * 141)
    for dimension, slack in enumerate([0, 0, 1.5, 1.5, 1.5, 0, 1.5, 0]):
        estimates = bounds.losses(False, slack)[dimension:]
        exact = state.losses(torch.arange(dimension, 141), False)
        if slack:
            assert (estimates < 0.99 * exact).all()
            assert (estimates > exact - slack * len(repeated)).all()
        else:
            torch.testing.assert_close(estimates, exact, rtol=2e-6, atol=0)
        state.add(dimension)


@pytest.mark.parametrize("criterion", ["likelihood", "accuracy"])
@pytest.mark.parametrize("separation", [0.2, 1, 3])
def test_leaving_values_out_never_changes_a_long_search(criterion, separation):
    problem = random_problem(14, values=5, width=150, sizes=(900, 400, 20), separation=separation)
    screened, exact = (
        select_dimensions(*problem, k=40, estimator="map", criterion=criterion, engine=engine, device="cpu")
        for engine in ("numba", "torch")
    )
    assert screened.dimensions == exact.dimensions


def test_the_cpu_kernel_scores_capped_odds_in_full():
    train, (vectors, labels), test = random_problem(12, separation=30)
    splits = splits_from_arrays(train, (vectors, np.roll(labels, 1)), test)
    device = torch.device("cpu")
    model = GaussianModel(
        splits.train, splits.dev, list(range(3)), ProbeOptions(estimator="map", device=device.type)
    )
    state = Conditional(model.gaussians, model.dev, steps=1)
    exact = state.losses(torch.arange(12), False)
    assert exact.max() > 110 * len(labels)
    estimates = LossBounds(state, kernel_of("numba"), budget=2**20).losses(False)
    torch.testing.assert_close(estimates, exact, rtol=1e-5, atol=0)


def test_the_cpu_kernel_keeps_to_the_users_thread_limit():
    script = (
        "import torch; from probing import select_dimensions; from tests.support.reference_probe import *;"
        "select_dimensions(*random_problem(0), k=2, estimator='map', device='cpu'); print(torch.get_num_threads())"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    project = Path(__file__).parents[3]
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=project).strip() == b"1"
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")
def test_the_gpu_kernel_under_tritons_interpreter():
    # Triton decides when it is imported whether to interpret, so this takes a process of its own.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "(every_candidate and 25) or criteria or duplicate",
    ]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.slow
def test_a_cut_cache_of_the_cpu_kernel_is_compiled_again(tmp_path):
    script = (
        "from probing import select_dimensions; from tests.support.reference_probe import *;"
        "print(select_dimensions(*random_problem(0), k=3, estimator='map', device='cpu').dimensions)"
    )
    run = {"env": {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}, "cwd": Path(__file__).parents[3]}
    expected = subprocess.check_output([sys.executable, "-c", script], **run)
    files = list(tmp_path.rglob("*.nb[ci]"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert subprocess.check_output([sys.executable, "-c", script], **run) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or INTERPRETED, reason="Triton compiles on Linux only")
@pytest.mark.parametrize("count_mistakes", [False, True])
def test_the_gpu_kernel_compiles_for_an_h100(count_mistakes, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton, module = import_module("triton"), import_module("probing.probe.gaussian.triton_kernel")
    constants = {
        "count_mistakes": count_mistakes,
        "width": 768,
        "values": 6,
        "clear_odds": module.CLEAR_ODDS,
        "example_tile": module._EXAMPLE_TILE,
        "width_tile": module._WIDTH_TILE,
    }
    kinds = {"labels": "*i64", "weights": "*fp64", "examples": "i32"} | dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "*fp32") for name in module._sweep.arg_names}
    compiled = triton.compile(
        triton.compiler.ASTSource(module._sweep, signature, constants),
        target=triton.backends.compiler.GPUTarget("cuda", 90, 32),
        options={"num_warps": module._WARPS},
    )
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
