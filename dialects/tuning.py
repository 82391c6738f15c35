"""The thresholds of the compiler's heuristics. None changes a result beyond rounding.

A module holds them in its target, so they are in each dump and in the cache's key. Each section names the benchmark
with which to fit it, as in `python -m benchmarks.jobs`. The values are for an H100. What the hardware, PyTorch or
exactness dictates is no threshold, and stays a constant beside its code.
"""

from __future__ import annotations

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Tuning:
    # --- The time of library calls: `jobs` ---
    # Beyond its launch, a matmul spends about this long filling and draining its pipeline. An estimate.
    matmul_ramp_seconds: float = 1.5e-6
    # A result of fewer tiles than the GPU has multiprocessors is split along the sum, at up to this cost.
    matmul_tile: int = 128
    matmul_split_slowdown: float = 0.35
    # GPT-2 spent 4.5 ms in a misaligned kernel for a head whose three matmuls take 1.1 ms each when aligned.
    misaligned_slowdown: float = 3.0
    # Rates relative to a half-precision matmul.
    attention_rate: float = 0.5
    grouped_matmul_rate: float = 0.75
    full_precision_rate: float = 0.1

    # --- Generated matmuls: `matmuls` ---
    # The columns that a tile may have. It takes as long as a somewhat wider one at a multiple of the library's rate.
    tile_columns: tuple[int, ...] = (128, 192, 256)
    tile_overhead_columns: int = 12
    tile_rate: float = 1.1
    # Beyond its launch, a kernel spends this long making its tensor maps and filling its stages.
    tile_ramp_seconds: float = 4e-6
    # The tiles of clusters that lie above one another in a band. Their factors then fit L2.
    matmul_band: int = 8
    # An epilogue has few threads. Its instructions and its traffic take this many times as long as a loop kernel's.
    epilogue_slowdown: float = 1.4
    # A call of the math library is this much slower again, since so few threads cannot hide its branches.
    epilogue_call_slowdown: float = 3.0
    # What each of them asks for before it computes. A prefetch of the whole tile into L2 cost up to 7% instead.
    epilogue_bytes_in_flight: int = 256
    # It asks before the tile is multiplied, if that and the sums take at most this many registers.
    max_held_registers: int = 192
    # The rate at which a multiprocessor's epilogues read again what L2 holds, as a rotary embedding's angles.
    epilogue_reread_rate: float = 3e10
    # A group gets a root only for this share of its time, which covers the error of the estimates.
    min_root_gain: float = 0.03
    # A matmul without an epilogue needs more, since its kernel must be compiled and cannot add to a `.grad`.
    min_lone_gain: float = 0.1
    # `autotune` times the groups that are expected to lose at most this share, and takes those that gain this share.
    max_timed_loss: float = 0.25
    min_timed_gain: float = 0.02
    timed_launches: int = 20
    # A sum is split into at most this many shares, of at least this many terms.
    max_sum_shares: int = 16
    min_share_terms: int = 512
    # Writing and adding the shares takes this many times as long as their bytes do in a copy.
    shares_slowdown: float = 1.3
    # Rows that threads gather take this many times as long to multiply as those that TMA loads.
    gathered_rows_slowdown: float = 1.05
    # Each matmul of a sum has a main loop of its own in the kernel.
    max_joined_matmuls: int = 4
    # Where sizes vary a CUDA graph often does not serve, so each library call that such a sum spares is worth this, up
    # to this share of their time. In `sft`, the GPU then takes 3% longer, and the host a quarter less.
    spared_call_seconds: float = 50e-6
    max_spared_share: float = 0.3

    # --- Rewriting matmuls: `jobs`, of which `lora` has the adapters ---
    # From this length on, a dimension is padded to whole 128-byte lines, which adds at most 3% to it.
    min_line_padded: int = 2048
    # A padded result that only the caller gets is made in blocks of about this size.
    padded_block_bytes: int = 64 * MIB
    # Merging keeps the operands of all members alive at once. They may have this much side by side, and one above the
    # other no more than `row_chunk_bytes`, or the chunks of logits would be joined again.
    max_merged_bytes: int = 512 * MIB
    # A matmul that is this many times narrower than the widest of its group is merged only with its like.
    thin_matmul_ratio: int = 16
    # Some columns of a smaller result are not worth the launch of a copy, which frees the others.
    min_copied_out_bytes: int = 4 * MIB
    # The matrix that takes a constant factor is at least this many times smaller than the one that loses it.
    min_scaled_ratio: int = 8
    # The parts of a smaller sum of gradients take little memory, and one kernel that adds them all moves fewer bytes.
    min_accumulated_bytes: int = 64 * MIB
    # For a smaller gradient, the checks for adding to `.grad` take the host longer than the GPU takes to add it.
    min_added_gradient_bytes: int = MIB
    # A kernel's result of this size, such as the gradient of a chunk of logits, may take the place of a matmul's.
    min_overwritten_bytes: int = 120 * MIB

    # --- Chunks: `jobs` with and without `loss_only`, and `context` ---
    # Each chunk of rows costs one more pass over the weight's gradient, so chunks are large and few.
    row_chunk_bytes: int = 256 * MIB
    max_row_chunks: int = 16
    # With fewer rows for each of a trained weight's columns, the sum of its gradients takes more than chunks save.
    min_rows_per_column: int = 3
    # No chunk of columns is smaller, so that its matmuls fill a GPU.
    column_chunk_bytes: int = 160 * MIB
    max_column_chunks: int = 6
    # Where no plan meets a budget, chunks of both kinds become this many times smaller, while that helps.
    chunk_shrink: int = 4
    # An output layer widens at least this much. An MLP does not, and its partial results would be as large as a chunk.
    min_output_widening: int = 12
    # A matmul that widens more than this is no MLP's, and a smaller result is not worth cutting up.
    max_mlp_widening: int = 32
    min_chunked_activation_bytes: int = 16 * MIB

    # --- Live rows: `jobs`, of which `chat`, `padded` and `preference` have padding ---
    # Dead rows are skipped where that saves this long and this share of a step, which pays for the wait for their
    # number and for the gathers. They are not counted where it would not pay with this share of them dead.
    min_skipped_seconds: float = 1e-3
    min_skipped_share: float = 0.06
    max_dead_share: float = 0.75
    # A step takes this many times as long as its matmuls, and the host this long for each op without a CUDA graph.
    step_to_matmuls: float = 1.3
    host_seconds_per_op: float = 50e-6
    # Batches without padding are counted ever more rarely, down to once in this many calls.
    max_calls_uncounted: int = 64
    # The live rows are filled up to a multiple of a matmul's tile, so that sizes repeat.
    live_row_multiple: int = 128
    # For a CUDA graph they are filled up to one of this many sizes, which shrinks only after so many calls.
    live_row_capacities: int = 16
    calls_to_shrink: int = 32
    # Forward can have dead rows only if its largest result is this many times smaller than its largest matmul's.
    min_dropped_ratio: int = 12
    # Where the rows that are counted before forward have less of the work, backward counts its own as well.
    min_share_ahead: float = 0.6
    # The share of live rows for which the cut and the chunks are planned.
    usual_live_share: float = 0.6
    # The rows that have a gradient are a set apart from those that they see, if they have this share of the work.
    min_own_share: float = 0.02
    # Counting frees no saved value, so what it makes on its way to a gradient may add only this share to them.
    max_carried_share: float = 0.04
    # A gradient with more elements in a row is not followed further, in search of a mask, before its rows are counted.
    max_narrow_row: int = 8
    # A gate is sought through at most this many ops.
    max_gate_depth: int = 32
    # Each of attention's masks takes three passes over all pairs of a query and a key.
    max_live_masks: int = 4
    # Each space of rows, such as an encoder's or a decoder's, takes a pass over the function.
    max_row_spaces: int = 3

    # --- Other passes: `jobs`, of which `experts` sorts and `convnext` has grouped convolutions ---
    # Grouped convolutions gained from channels-last with small windows, and lost an eighth with one of 128 elements.
    max_grouped_window: int = 49
    # Wider ones run as matmuls, if a group has the channels to fill a tile's depth and their windows fit in this much.
    min_unfolded_channels: int = 16
    max_unfolded_bytes: int = 2048 * MIB
    # A thread of a depthwise convolution holds a row of the window, and a run of one of these lengths, in registers.
    max_depthwise_columns: int = 9
    depthwise_runs: tuple[int, ...] = (8, 7, 6)
    # With its loads and conversions, a product takes about this many instructions.
    instructions_per_tap: float = 2.0
    # The threads on each multiprocessor among which its weight's gradient is divided.
    depthwise_threads: int = 512
    # A scatter becomes a gather only if that reads at most this many times as many elements.
    max_collected: int = 4
    # The float32 sums of a scatter along rows that a thread block holds in shared memory.
    shared_scatter_sums: int = 8192
    # A pooling kernel grows with the elements of a window, and with the windows that span an element.
    max_pooled_reads: int = 25
    # The ops through which a convolution's input is made again. Ample for a norm and an activation.
    max_remade_ops: int = 24
    # Up to this length PyTorch sorts within one thread block, and narrower keys gain nothing.
    max_wide_keys: int = 4096
    # A recomputed value of this size, such as a scaled adapter, also serves where backward has an equal one.
    max_shared_recomputed_bytes: int = MIB
    # A gather moves up only if it keeps at most one element in this many, and through at most this many ops.
    min_gather_shrink: int = 16
    max_gather_depth: int = 8

    # --- Fusion: `kernels` and `jobs` ---
    # Below this many elements a launch takes longer than the work, and ours is no quicker to start than PyTorch's.
    min_single_op_elements: int = 1 << 16
    # Beyond these a kernel spills registers or compiles slowly.
    max_group_ops: int = 128
    max_group_reductions: int = 8
    max_group_operands: int = 48
    # Values made from nothing but this many ops (fills, ranges, masks of positions) are computed where they are read.
    max_generated_ops: int = 10
    # So are values that take at most this many cheap ops to make from fewer bytes, such as a centred half tensor.
    max_widened_ops: int = 6
    # A single number that takes more instructions gets a kernel of its own. Memory is idle while threads work it out.
    max_repeated_instructions: int = 64
    # A merge across more library calls than this delays work that long, and is made only if that frees memory.
    max_calls_spanned: int = 6
    # No merge may hold this much more across any library call. It is just under the least that a chunk of logits has.
    max_bytes_delayed: int = 120 * MIB
    # How many of a tensor's next readers are tried as partners for each reader.
    siblings_tried: int = 8
    # Each part of a bundle is compiled separately. It makes all its results at once, and so holds some of them longer.
    max_bundle_parts: int = 24
    max_bundle_bytes: int = 32 * MIB
    # CUDA passes 4 KiB of parameters, in which its sizes must fit too.
    max_bundle_operands: int = 200
    # A kernel that also reduces across rows keeps a row of partial sums in registers for each such reduction.
    max_crossed_columns: int = 8192
    max_crossed_reductions: int = 4
    # Sums over segments of rows may come on top, where the rows are this short.
    max_segmented_columns: int = 4096
    max_segmented_reductions: int = 6
    # Each segment leaves partial sums, which must be small beside its rows.
    min_segment_rows: int = 32

    # --- Loop kernels on CUDA: `kernels` ---
    # Vectors are used if this share of the contiguous traffic is aligned for them. The rest moves element by element.
    min_aligned_share: float = 0.8
    # Along a shorter axis that vectors do not divide, as a group's ten channels are, a kernel takes twice as long.
    min_unaligned_run: int = 64
    # Elements of a row that one thread keeps in registers, summed over the tensors that it holds.
    register_elements: int = 16
    max_register_steps: int = 8
    # The same for a row too long for that, if it saves reading the row again.
    max_register_elements: int = 96
    # The threads that may share a row in registers, and a row that they loop over. And the fewest in a thread block.
    row_teams: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
    looped_teams: tuple[int, ...] = (1024, 512, 256)
    min_row_threads: int = 128
    # A loop's thread has so many bytes in flight, unless its trip would evaluate more elements of terms than this.
    bytes_in_flight: int = 64
    max_unrolled_terms: int = 1000
    # A transposing thread repeats the body for each row of its tile. This bounds the terms that it evaluates.
    max_tile_terms: int = 640
    # A reduction is split only above this size, and only so far that each thread keeps this many steps.
    min_split_bytes: int = MIB
    min_split_steps: int = 8
    # A kernel that also reduces across rows loops in only as many thread blocks as fit at once, since each leaves a row
    # of sums. These are the threads of one, and of a multiprocessor, for few and for many running sums in each thread.
    light_crossing: tuple[int, int] = (384, 768)
    heavy_crossing: tuple[int, int] = (192, 576)
    max_crossing_team: int = 256
    # With more running sums for each column, a thread takes fewer columns.
    max_wide_crossings: int = 4
    max_waves: int = 4

    # --- Attention: `attention` and `jobs` ---
    # From this many scores on, attention without tensor-core kernels runs in blocks, at the price of one more matmul.
    min_blocked_scores: int = 1 << 24
    # The scores in such a block, on the CPU and on a GPU. No block has fewer queries than a tile.
    block_scores: tuple[int, int] = (1 << 22, 1 << 25)
    # Times relative to the library's without a mask. Ours is light on Hopper up to this size of head, and then gains in
    # backward more than it loses in forward.
    max_narrow_head: int = 64
    light_training_slowdown: float = 0.9
    light_attention_slowdown: float = 1.1
    # Where a query sees more keys, its two matmuls more in backward outweigh what cuDNN spends on each row.
    max_gaining_keys: int = 1536
    heavy_attention_slowdown: float = 1.4
    masked_library_slowdown: float = 2.0
    dense_bias_slowdown: float = 2.5
    # cuDNN plans for each new length, which may come with any call.
    attention_plan_seconds: float = 0.15
    # In a graph with fewer scores, such as one layer's, the library cannot make up for a wait to read the mask.
    min_scores_for_a_wait: int = 1 << 27
    # With fewer thread blocks for each multiprocessor, the heads of a group each get blocks of their own in backward.
    blocks_to_fill: int = 4
    # From this size on, the scores' gradient is not stored for a bias that samples share, but added up with atomics.
    min_summed_score_bytes: int = 128 * MIB
    # A score function of more terms needs its registers.
    max_light_terms: int = 64
    # On Hopper, attention of this many queries and keys is loaded through TMA, if so many stages fit.
    min_pipelined_length: int = 512
    min_attention_stages: int = 3
    # What a team's thread needs beside its accumulators.
    spare_team_registers: int = 40
    # Streamed matrices of this size stay in L2, so the longest rows of all samples can come first.
    max_shared_attention_bytes: int = 24 * MIB
    # With a fixed number of queries below this, most of a tile would be idle.
    min_tiled_queries: int = 64
    # A larger mask is made in blocks of rows to be read, and stays unread if it needs a larger tensor in one piece.
    mask_block_elements: int = 1 << 25
    max_mask_elements: int = 1 << 28
    # Masks that keep turning out to be of no use are read ever more rarely, down to once in this many calls.
    max_calls_unread: int = 64
    # After this many variants of a graph, other masks run the variant that assumes nothing.
    max_mask_variants: int = 4

    # --- The cut: `jobs`, and `budget` for the rest ---
    # Bytes of traffic that holding one byte until backward is worth. Above 1, an operand of a weight's gradient is
    # written again by a kernel that reads its inputs anyway. Below 2, nothing is recomputed by a kernel of its own.
    memory_price: float = 1.5
    # A recomputed op's instructions that loads and stores do not hide: 2% of five. Philox is too heavy to hide at all.
    exposed_instructions: float = 0.1
    draw_instructions: int = 20
    # A segment holds at least this many times the bytes that cross its boundary.
    segment_to_boundary: int = 2
    # Between two cuts, another is sought while they differ by this share of the saved bytes.
    cut_gap: float = 0.06
    # A plan lowers the estimated peak by at least this share, and a new cut spreads in steps of about this share of it.
    min_plan_gain: float = 0.01
    plan_step: float = 0.04
    # While other ways remain, recomputation must take this share of the bytes that it frees off the peak.
    worthwhile_share: float = 0.5
    # A new plan for larger sizes leaves this much room in those that have grown, so that few plans are made.
    replanning_room: float = 1.25
    # Until a backward shows how many calls share a budget, they keep their usual plans only within this share of it.
    unplanned_budget_share: float = 0.125
    # A graph that keeps less of the budget gets no second plan.
    min_lean_share: float = 0.01
    # A smaller value is not worth the calls that a copy to host memory takes.
    min_offloaded_bytes: int = MIB
    # Where the link cannot keep up, the device waits, so that copies hold no more than this many of the largest value.
    max_copies_under_way: int = 3

    # --- CUDA graphs: `jobs` and `models` ---
    # The first call compiles. The next ones are timed.
    timed_calls: int = 2
    # A graph pays where the host needs this share of the GPU's time. Guards, autograd and the user's own code are taken
    # to need as long again as queueing the work does.
    min_host_share: float = 0.8
    # They count for at most this if so many bytes of gradients would be in memory twice, and not at all if results.
    max_other_seconds: float = 8e-3
    large_copy_bytes: int = 256 * MIB
    # The host must also need twice as long as a replay and the copies of its results take.
    replay_seconds: float = 40e-6
    copy_bytes_per_second: float = 1.2e12
    # The sets of sizes that have graphs. After so many calls in a row, another takes the place of the oldest.
    max_replayed_sizes: int = 32
    calls_to_displace: int = 8
    # Where this many times more sizes are multiples of the step than not, each is recorded when it first comes.
    size_step: int = 8
    min_rounded_ratio: int = 3
    max_rounded_sizes: int = 512
    # A recording takes this many times as long as queueing the work. Where sizes vary and it would be repaid only after
    # more than so many replays, a set of sizes must first come that often.
    recording_slowdown: float = 5.0
    max_calls_to_repay: int = 8
    # The sets of sizes within one step that have a pool each.
    max_lanes: int = 3
    # For each set of sizes: how often a step is recorded, and how many of its calls.
    max_recordings: int = 4
    max_recorded_calls: int = 128
    # A recording whose calls have replayed this often has paid, and is not counted. Each `generate` may bring a cache.
    replays_that_pay: int = 32
    misses_before_recapture: int = 3
    # Another thread that is in the way of a capture, or a lack of memory, is looked for again after this many calls.
    calls_before_retry: int = 32
    # How long a capture waits for the device to finish what is queued: a few steps of a job that a graph pays for.
    patience_seconds: float = 0.15
    # The allocator reserves up to this many times what is allocated.
    fragmentation: float = 1.5
    # Queueing one op outside the graph takes the host about as long as the GPU takes to copy this many bytes.
    bytes_per_queued_op: int = 32 * MIB
    max_ops_outside: int = 40
    # Pointing a captured kernel at another tensor takes the host about as long as the GPU takes to copy this much.
    min_redirected_bytes: int = 8 * MIB
    # An argument often comes at the address that it had before, which takes no edit.
    min_redirected_argument_bytes: int = 64 * KIB
