"""Programs on which a sweep once failed, shrunk. Each has part of the reason why it runs uncompiled, if it does."""

from sweeps.programs import Program

SHRUNK = {}


def case(name, setup, steps, outputs, uncompiled="", dynamic=False):
    SHRUNK[name] = Program(*(tuple(text.split("; ")) for text in (setup, steps, outputs)), dynamic), uncompiled


SQUARE = "b0 = noise(0, [4, 4], f64); x0 = b0"
TRAINED = "l0 = noise(0, [4, 4], f64).requires_grad_(); b0 = l0 * 1"

case("custom_op_reads_what_it_writes", SQUARE, "v0 = ops.step_all([x0, x0[2:]], None, x0); v1 = v0 + 1", "v1")
case("custom_op_writes_a_symbolic_view", SQUARE, "ops.exchange(x0.mT, x0[1:3]); v0 = x0 + 1", "v0", dynamic=True)
case("custom_op_writes_a_detached_alias", SQUARE, "ops.exchange(x0, x0.detach())", "x0", "two aliases")
case(
    "scatter_keeps_strides",
    "b0 = noise(0, [4, 4], f64); x0 = b0.mT; x1 = indices([[3], [0]])",
    "v0 = x0 * 1; v0.scatter_(0, x1, 2.0); v1 = v0 + 1",
    "v0; v1",
)
case(
    "scatter_through_a_transposed_reshape",
    "b0 = noise(0, [8], f64); x0 = b0; x1 = indices([[3], [0]])",
    "x0.view(2, 4).mT.scatter_(0, x1, 2.0); v0 = x0 + 1",
    "v0",
)
case(
    "scatter_copies_the_gaps_of_a_written_input",
    "b0 = noise(0, [6, 6], f64); x0 = b0.diagonal(); x1 = indices([0, 3])",
    "x0.index_put_((x1,), x0.new_ones(2), True); v0 = x0.slice_scatter(x0[:2] * 2, 0, 1, 3)",
    "v0",
    "with gaps",
)
case(
    "scatter_result_with_gaps_is_written",
    "b0 = noise(0, [4, 4], f64); x0 = b0[:, 0]",
    "v0 = x0.slice_scatter(x0[:2] * 2, 0, 1, 3); v0.reshape([4]).add_(v0.clone())",
    "v0",
    "with gaps",
)
case(
    "a_size_is_fixed_during_import",
    "b0 = noise(0, [2, 4, 4], f64); x0 = b0",
    "v0 = x0.slice_scatter(x0[0:1].expand([1, 4, 4]), 0, 1, 3); v1 = v0.sin() + 1",
    "v0; v1",
    dynamic=True,
)
case("masked_fill_keeps_strides", SQUARE, "x0.mT.masked_fill_(x0 > 0, 2); v0 = x0 + 1", "v0")
case("out_keeps_strides", SQUARE, "v0 = x0.clone(); torch.add(x0.mT, 1, out=v0); v1 = v0 + 1", "v0; v1")
case("uint8_image", "x0 = noise(0, [1, 1, 4, 4], u8)", "v0 = F.interpolate(x0, 7, mode='bilinear')", "v0", "uint8")
case(
    "unpooling_keeps_channels_last",
    "x0 = noise(0, [1, 1, 2, 3], f32).permute(0, 3, 1, 2); x1 = indices([[[[0, 3]]] * 3])",
    "v0 = F.max_unpool2d(x0, x1, 2); v1 = v0 + 1",
    "v0; v1",
)
case(
    "write_to_a_float64_scalar",
    "b0 = noise(0, [8], f64); x0 = b0[3]; x1 = noise(1, [4], f64)",
    "x0.add_(x1[2]); v0 = x1 + 1",
    "v0",
)
case("history_for_a_detached_alias", f"{TRAINED}; x0 = b0", "v0 = x0.detach(); v0[1].copy_(x0[0])", "v0", "detached")
case("foreach_on_a_view", f"{TRAINED}; x0 = b0", "v0 = x0[:1]; torch._foreach_add_([v0], [v0 * 2])", "v0", "_foreach_")
case("piece_of_a_written_input", f"{TRAINED}; x0 = b0", "x0.mul_(2); v0 = x0.chunk(2)[1]", "v0", "a piece")
case(
    "history_for_one_of_two_views",
    f"{TRAINED}; x0 = b0; b1 = noise(1, [2, 4], f64); x1 = b1[0]; x2 = b1[1]",
    "v0 = x2 + 1; x1.mul_(x0[0]); v1 = x2.view(2, 2)",
    "v0; v1",
    "several views",
)
case("write_to_a_broadcast_input", f"{TRAINED}; x0 = b0.expand(2, 4, 4)", "x0[1].mul_(2); v0 = x0 + 1", "v0", "itself")
case("foreach_on_an_input", f"{TRAINED}; x0 = b0", "torch._foreach_add_([x0], [x0 * 2]); v0 = x0 + 1", "v0")
case(
    "foreach_on_an_input_that_is_a_view",
    f"{TRAINED}; x0 = b0[1:]",
    "torch._foreach_mul_([x0], 2); v0 = x0 + 1",
    "v0",
    "_foreach_",
)
case(
    "copies_of_a_written_input_with_gaps",
    "b0 = noise(0, [4, 4], f64); x0 = b0[:, 2:]",
    "x0.add_(1); v0 = x0.reshape(-1); v1 = x0.contiguous(); v2 = torch.flatten(x0); v0.mul_(2); v1.mul_(3); v2.mul_(5)",
    "v0; v1; v2",
)
case("gradient_of_overlapping_windows", f"{TRAINED}; x0 = b0", "v0 = x0.sigmoid().unfold(1, 2, 1)", "v0")
case(
    "fixed_row_of_a_symbolic_pad",
    "x0 = noise(0, [3, 11, 5], f32)",
    "v0 = F.pad(x0, (0, 3, 2, -1), value=1); v1 = torch.maximum(v0, v0[:, :1, 7:8]); v2 = v0[:, 4] + 1",
    "v1; v2",
    dynamic=True,
)
case(
    "saved_input_shares_a_version_with_a_written_one",
    f"{TRAINED}; x0 = b0[:1]; x1 = b0[1:]",
    "v0 = x1.clone(); x0.fill_(1.5); v1 = v0 * v0",
    "v1",
)
case(
    "overlapping_inputs_that_aot_autograd_cannot_trace",
    f"{TRAINED}; x0 = b0.diagonal(); x1 = b0",
    "with torch.no_grad(): x1.add_(x0 * 2); v0 = x0 + x0",
    "v0",
    "AOTAutograd",
)
case(
    "roll_keeps_channels_last",
    "x0 = noise(0, [13, 2, 4, 16], f32).permute([0, 3, 1, 2]); x1 = noise(1, [2, 2, 3, 2, 4], f32).movedim(-1, 1)",
    "v0 = x0.roll(2, 0); v1 = torch.roll(x0, (0, -1), dims=(1, 2)) + 1; v2 = x0.roll(3) + 1; v3 = x1.roll(1, 3) + 1",
    "v0; v1; v2; v3",
)
case("sum_that_cancels", "x0 = noise(0, [130, 130], f32)", "v0 = x0 - x0.mean(0, True); v1 = v0.sum()", "v1")
