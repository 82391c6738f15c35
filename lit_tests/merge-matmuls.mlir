// RUN: %opt --form-matmuls --merge-matmuls %s | %filecheck %s

!t = !torch.vtensor<[256,256],bf16>

// CHECK-LABEL: @a_shared_input
// CHECK: %[[W:.*]] = torch.aten.cat {{.*}}[256,768]
// CHECK-NEXT: "fusecut.matmul"(%{{.*}}, %[[W]]
// CHECK-NOT: "fusecut.matmul"
// CHECK: return
func.func @a_shared_input(%x: !t {fusecut.layout = "device=cuda:0"}, %a: !t {fusecut.layout = "device=cuda:0"}, %b: !t {fusecut.layout = "device=cuda:0"}, %c: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %q = torch.aten.mm %x, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %k = torch.aten.mm %x, %b {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %v = torch.aten.mm %x, %c {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %p = torch.aten.mul.Tensor %q, %k {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %r = torch.aten.mul.Tensor %p, %v {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  return %r : !t
}

// CHECK-LABEL: @not_if_each_needs_the_last
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_if_each_needs_the_last(%x: !t {fusecut.layout = "device=cuda:0"}, %a: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %q = torch.aten.mm %x, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %k = torch.aten.mm %x, %q {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %v = torch.aten.mm %x, %k {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %r = torch.aten.sin %v {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  return %r : !t
}

!row = !torch.vtensor<[1,256],bf16>
!wide = !torch.vtensor<[256,256],f32>
!half = !torch.vtensor<[256,256],f16>
!odd = !torch.vtensor<[256,252],bf16>

// CHECK-LABEL: @a_shared_right_factor
// CHECK: %[[X:.*]] = torch.aten.cat {{.*}}[512,256]
// CHECK-NEXT: "fusecut.matmul"(%[[X]], %arg2
// CHECK-NOT: "fusecut.matmul"
// CHECK: return
func.func @a_shared_right_factor(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}, %w: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %a = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %b = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %p = torch.aten.mm %a, %w {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %q = torch.aten.mm %b, %w {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  return %r : !t
}

// CHECK-LABEL: @not_across_checkpoints
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_across_checkpoints(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}, %w: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %a = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %b = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %p = torch.aten.mm %a, %w {fusecut.layout = ["device=cuda:0"], fusecut.policy = "must_recompute"} : !t, !t -> !t
  %q = torch.aten.mm %b, %w {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  return %r : !t
}

// CHECK-LABEL: @not_if_a_part_would_be_misaligned
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_if_a_part_would_be_misaligned(%x: !t {fusecut.layout = "device=cuda:0"}, %a: !odd {fusecut.layout = "device=cuda:0"}, %b: !odd {fusecut.layout = "device=cuda:0"}) -> !odd {
  %p = torch.aten.mm %x, %a {fusecut.layout = ["device=cuda:0"]} : !t, !odd -> !odd
  %q = torch.aten.mm %x, %b {fusecut.layout = ["device=cuda:0"]} : !t, !odd -> !odd
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !odd, !odd -> !odd
  return %r : !odd
}

// CHECK-LABEL: @a_sum
// CHECK-COUNT-2: torch.aten.cat
// CHECK: %[[S:.*]] = "fusecut.matmul"{{.*}}[256,512]{{.*}}[512,256]
// CHECK-NEXT: return %[[S]]
func.func @a_sum(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %g = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %h = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %a = torch.aten.cos %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %b = torch.aten.cos %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %one = torch.constant.int 1
  %r = torch.aten.add.Tensor %p, %q, %one {fusecut.layout = ["device=cuda:0"]} : !t, !t, !torch.int -> !t
  return %r : !t
}

// CHECK-LABEL: @not_a_sum_whose_term_is_read_too
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_a_sum_whose_term_is_read_too(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}) -> (!t, !t) {
  %g = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %h = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %a = torch.aten.cos %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %b = torch.aten.cos %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %one = torch.constant.int 1
  %r = torch.aten.add.Tensor %p, %q, %one {fusecut.layout = ["device=cuda:0"]} : !t, !t, !torch.int -> !t
  return %r, %p : !t, !t
}

// CHECK-LABEL: @not_a_sum_of_terms_of_different_tangents
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_a_sum_of_terms_of_different_tangents(%w: !t {fusecut.layout = "device=cuda:0"}, %x: !t {fusecut.layout = "device=cuda:0", fusecut.role = "tangent"}, %y: !t {fusecut.layout = "device=cuda:0", fusecut.role = "tangent"}) -> !t {
  %g = torch.aten.neg %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %h = torch.aten.neg %y {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %a = torch.aten.sin %w {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %b = torch.aten.cos %w {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !t -> !t
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !t -> !t
  %one = torch.constant.int 1
  %r = torch.aten.add.Tensor %p, %q, %one {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !t, !torch.int -> !t
  return %r : !t
}

// CHECK-LABEL: @a_sum_of_widened_gradients
// CHECK: "fusecut.matmul"{{.*}}[256,512]
// CHECK-NOT: "fusecut.matmul"
// CHECK: return
func.func @a_sum_of_widened_gradients(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}) -> !wide {
  %g = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %h = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %a = torch.aten.cos %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %b = torch.aten.cos %y {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t -> !t
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !t -> !t
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !t -> !t
  %f32 = torch.constant.int 6
  %none = torch.constant.none
  %no = torch.constant.bool false
  %u = torch.aten._to_copy %p, %f32, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !wide
  %v = torch.aten._to_copy %q, %f32, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !t, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !wide
  %one = torch.constant.int 1
  %r = torch.aten.add.Tensor %u, %v, %one {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !wide, !wide, !torch.int -> !wide
  return %r : !wide
}

// CHECK-LABEL: @not_in_float16_where_the_total_could_overflow
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_in_float16_where_the_total_could_overflow(%x: !half {fusecut.layout = "device=cuda:0"}, %y: !half {fusecut.layout = "device=cuda:0"}) -> !wide {
  %g = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half -> !half
  %h = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half -> !half
  %a = torch.aten.cos %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half -> !half
  %b = torch.aten.cos %y {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half -> !half
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half, !half -> !half
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half, !half -> !half
  %f32 = torch.constant.int 6
  %none = torch.constant.none
  %no = torch.constant.bool false
  %u = torch.aten._to_copy %p, %f32, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !wide
  %v = torch.aten._to_copy %q, %f32, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !wide
  %one = torch.constant.int 1
  %r = torch.aten.add.Tensor %u, %v, %one {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !wide, !wide, !torch.int -> !wide
  return %r : !wide
}

// CHECK-LABEL: @the_column_sums_of_joined_pieces
// CHECK: %[[J:.*]] = torch.aten.cat
// CHECK: torch.aten.sum.dim_IntList %[[J]]{{.*}}[1,512]
// CHECK-NOT: torch.aten.sum
// CHECK: return
func.func @the_column_sums_of_joined_pieces(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}) -> (!t, !row) {
  %g = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %h = torch.aten.cos %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %p = torch.aten.mm %x, %g {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %q = torch.aten.mm %x, %h {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %zero = torch.constant.int 0
  %rows = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %s = torch.aten.sum.dim_IntList %g, %rows, %yes, %none {fusecut.layout = ["device=cuda:0"]} : !t, !torch.list<int>, !torch.bool, !torch.none -> !row
  %t = torch.aten.sum.dim_IntList %h, %rows, %yes, %none {fusecut.layout = ["device=cuda:0"]} : !t, !torch.list<int>, !torch.bool, !torch.none -> !row
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %u = torch.aten.mul.Tensor %s, %t {fusecut.layout = ["device=cuda:0"]} : !row, !row -> !row
  return %r, %u : !t, !row
}

// CHECK-LABEL: @not_if_only_one_piece_is_summed
// CHECK: torch.aten.cat
// CHECK-NOT: [1,512]
// CHECK: return
func.func @not_if_only_one_piece_is_summed(%x: !t {fusecut.layout = "device=cuda:0"}, %y: !t {fusecut.layout = "device=cuda:0"}) -> (!t, !row) {
  %g = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %h = torch.aten.cos %y {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %p = torch.aten.mm %x, %g {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %q = torch.aten.mm %x, %h {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %zero = torch.constant.int 0
  %rows = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %s = torch.aten.sum.dim_IntList %g, %rows, %yes, %none {fusecut.layout = ["device=cuda:0"]} : !t, !torch.list<int>, !torch.bool, !torch.none -> !row
  %t = torch.aten.sum.dim_IntList %y, %rows, %yes, %none {fusecut.layout = ["device=cuda:0"]} : !t, !torch.list<int>, !torch.bool, !torch.none -> !row
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %u = torch.aten.mul.Tensor %s, %t {fusecut.layout = ["device=cuda:0"]} : !row, !row -> !row
  return %r, %u : !t, !row
}

!thin = !torch.vtensor<[256,16],bf16>

// CHECK-LABEL: @thin_blocks
// CHECK: "fusecut.matmul"{{.*}}-> !torch.vtensor<[512,32],bf16>
// CHECK-NOT: "fusecut.matmul"
func.func @thin_blocks(%x: !t {fusecut.layout = "device=cuda:0"}, %t: !thin {fusecut.layout = "device=cuda:0"}, %u: !thin {fusecut.layout = "device=cuda:0"}) -> !thin {
  %g = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %h = torch.aten.cos %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %two = torch.constant.float 2.0
  %three = torch.constant.float 3.0
  %a = torch.aten.mul.Scalar %t, %two {fusecut.layout = ["device=cuda:0"]} : !thin, !torch.float -> !thin
  %b = torch.aten.mul.Scalar %t, %three {fusecut.layout = ["device=cuda:0"]} : !thin, !torch.float -> !thin
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"]} : !t, !thin -> !thin
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"]} : !t, !thin -> !thin
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !thin, !thin -> !thin
  return %r : !thin
}

// CHECK-LABEL: @not_thin_blocks_from_two_matrices
// CHECK-COUNT-2: "fusecut.matmul"{{.*}}-> !torch.vtensor<[256,16],bf16>
func.func @not_thin_blocks_from_two_matrices(%x: !t {fusecut.layout = "device=cuda:0"}, %t: !thin {fusecut.layout = "device=cuda:0"}, %u: !thin {fusecut.layout = "device=cuda:0"}) -> !thin {
  %g = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %h = torch.aten.cos %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %two = torch.constant.float 2.0
  %three = torch.constant.float 3.0
  %a = torch.aten.mul.Scalar %t, %two {fusecut.layout = ["device=cuda:0"]} : !thin, !torch.float -> !thin
  %b = torch.aten.mul.Scalar %u, %three {fusecut.layout = ["device=cuda:0"]} : !thin, !torch.float -> !thin
  %p = torch.aten.mm %g, %a {fusecut.layout = ["device=cuda:0"]} : !t, !thin -> !thin
  %q = torch.aten.mm %h, %b {fusecut.layout = ["device=cuda:0"]} : !t, !thin -> !thin
  %r = torch.aten.mul.Tensor %p, %q {fusecut.layout = ["device=cuda:0"]} : !thin, !thin -> !thin
  return %r : !thin
}
