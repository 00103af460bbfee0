"""Which of Triton's proxy fences are dropped."""

import meta_launches
import pytest
from compile_only import compile_for

from pullback.runtime.fences import without_repeated_fences

FENCE = "ttng.fence_async_shared {bCluster = false} loc(#loc1)"
DOT = "%d:2 = ttng.warp_group_dot %a, %b, %c {isAsync = true} : tensor<64x32xf32, #mma>"


def fences_kept(*lines):
    text = "".join(f"    {line}\n" for line in lines)
    shorter = without_repeated_fences(text)
    assert shorter.replace(FENCE, "").split() == text.replace(FENCE, "").split()
    return shorter.count(FENCE)


@pytest.mark.parametrize(
    "between",
    [
        [DOT, "%e = math.exp2 %d : tensor<64x32xf32>", "%f = ttg.convert_layout %e : tensor<64x32xf32>"],
        ["%g = scf.if %h -> (f32) {", "  scf.yield %e : f32", "} else {", "  scf.yield %f : f32", "} loc(#loc2)"],
        ['%m = "tt.reduce"(%e) <{axis = 1 : i32}> ({', "^bb0(%x: f32):", "  tt.reduce.return %x : f32", "}) : f32"],
    ],
    ids=["arithmetic", "a branch", "a reduction"],
)
def test_a_fence_with_no_write_since_the_last_is_dropped(between):
    assert fences_kept(FENCE, *between, FENCE, DOT) == 1


@pytest.mark.parametrize(
    "lines",
    [
        [FENCE, "%w = ttg.async_wait %t {num = 2 : i32}", FENCE],
        [FENCE, "%s = ttg.local_alloc %e : (tensor<64x32xbf16>)", FENCE],
        [FENCE, "ttg.local_store %e, %s : tensor<64x32xbf16>", FENCE],
        [FENCE, "scf.if %h {", "  ttg.local_store %e, %s : tensor<64x32xbf16>", "}", FENCE],
        [FENCE, "%u = ttng.never_seen %e", FENCE],
        [FENCE, "tt.call @helper() : () -> ()", FENCE],
        [FENCE, "%r:2 = scf.for %i = %a to %b step %c iter_args(%x = %y) {", f"  {FENCE}", "}"],
        ["scf.if %h {", f"  {FENCE}", "} else {", f"  {FENCE}", "}"],
        ["scf.if %h {", f"  {FENCE}", "}", FENCE],
        [f"  {FENCE}", "^bb2:  // 2 preds", f"  {FENCE}"],
    ],
)
def test_any_other_is_kept(lines):
    assert fences_kept(*lines) == 2


def test_a_mainloop_has_no_more_fences_than_waits():
    pytest.importorskip("triton")
    kernels = compile_for("sm_90", meta_launches.attention, size=64, biases=["own"])
    # Triton 3.6 to 3.8 have none there, and one ahead of it for each stationary operand.
    assert all(kernel.fences <= 2 for kernel in kernels), kernels
