// RUN: %opt --simplify %s | %filecheck %s

!t = !torch.vtensor<[8],f32>
!large = !torch.vtensor<[1048576],f32>

// CHECK-LABEL: @merges_equal_ops
// CHECK-NEXT: %[[A:.*]] = torch.aten.sin
// CHECK-NEXT: torch.aten.mul.Tensor %[[A]], %[[A]]
func.func @merges_equal_ops(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.sin %x : !t -> !t
  %c = torch.aten.mul.Tensor %a, %b : !t, !t -> !t
  return %c : !t
}

// CHECK-LABEL: @keeps_two_results_apart
// CHECK-NEXT: %[[A:.*]] = torch.aten.sin
// CHECK-NEXT: %[[B:.*]] = torch.aten.sin
// CHECK-NEXT: return %[[A]], %[[B]]
func.func @keeps_two_results_apart(%x: !t) -> (!t, !t) {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.sin %x : !t -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @keeps_a_recomputation
// CHECK-NEXT: %[[A:.*]] = torch.aten.sin
// CHECK-NEXT: %[[B:.*]] = torch.aten.sin {{.*}}recomputed
// CHECK-NEXT: torch.aten.mul.Tensor %[[A]], %[[B]]
func.func @keeps_a_recomputation(%x: !large) -> !large {
  %a = torch.aten.sin %x : !large -> !large
  %b = torch.aten.sin %x {fusecut.recomputed = true} : !large -> !large
  %c = torch.aten.mul.Tensor %a, %b : !large, !large -> !large
  return %c : !large
}

// CHECK-LABEL: @keeps_two_allocations_and_drops_their_model
// CHECK: %[[A:.*]] = torch.aten.empty_strided
// CHECK: %[[B:.*]] = torch.aten.empty_strided
// CHECK-NEXT: torch.aten.mul.Tensor %[[A]], %[[B]]
func.func @keeps_two_allocations_and_drops_their_model(%x: !t) -> !t {
  %n = torch.constant.none
  %a = torch.operator "torch.aten.empty_like"(%x, %n, %n, %n, %n, %n) : (!t, !torch.none, !torch.none, !torch.none, !torch.none, !torch.none) -> !t
  %b = torch.operator "torch.aten.empty_like"(%x, %n, %n, %n, %n, %n) : (!t, !torch.none, !torch.none, !torch.none, !torch.none, !torch.none) -> !t
  %c = torch.aten.mul.Tensor %a, %b : !t, !t -> !t
  return %c : !t
}

// CHECK-LABEL: @drops_a_dead_op
// CHECK-NEXT: return
func.func @drops_a_dead_op(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  return %x : !t
}

// CHECK-LABEL: @keeps_a_dead_draw
// CHECK: torch.aten.bernoulli
func.func @keeps_a_dead_draw(%x: !t) -> !t {
  %none = torch.constant.none
  %a = torch.aten.bernoulli %x, %none : !t, !torch.none -> !t
  return %x : !t
}

// CHECK-LABEL: @drops_an_inner_copy
// CHECK-NEXT: torch.aten.sin %arg0
func.func @drops_an_inner_copy(%x: !t) -> !t {
  %none = torch.constant.none
  %a = torch.aten.clone %x, %none : !t, !torch.none -> !t
  %b = torch.aten.sin %a : !t -> !t
  return %b : !t
}

// CHECK-LABEL: @keeps_a_returned_copy
// CHECK: torch.aten.clone
func.func @keeps_a_returned_copy(%x: !t) -> !t {
  %none = torch.constant.none
  %a = torch.aten.clone %x, %none : !t, !torch.none -> !t
  return %a : !t
}

!part = !torch.vtensor<[4],f32>

// CHECK-LABEL: @keeps_a_copy_that_gives_a_custom_op_its_own_storage
// CHECK: %[[C:.*]] = torch.aten.clone
// CHECK: "fusecut.call"(%[[C]])
func.func @keeps_a_copy_that_gives_a_custom_op_its_own_storage(%x: !t) -> !t {
  %none = torch.constant.none
  %c = torch.aten.clone %x, %none : !t, !torch.none -> !t
  %r = "fusecut.call"(%c) {fusecut.name = "custom", fusecut.object = 0} : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @drops_that_copy_of_a_whole_temporary
// CHECK-NOT: torch.aten.clone
// CHECK: return
func.func @drops_that_copy_of_a_whole_temporary(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %none = torch.constant.none
  %c = torch.aten.clone %a, %none : !t, !torch.none -> !t
  %r = "fusecut.call"(%c) {fusecut.name = "custom", fusecut.object = 0} : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @keeps_a_snapshot
// CHECK: torch.aten.clone
func.func @keeps_a_snapshot(%x: !t) -> !t attributes {fusecut.forward_outputs = 1} {
  %none = torch.constant.none
  %c = torch.aten.clone %x, %none {fusecut.snapshot} : !t, !torch.none -> !t
  %r = torch.aten.sin %c : !t -> !t
  return %r : !t
}

// CHECK-LABEL: @keeps_a_result_apart_from_what_backward_reads
// CHECK-COUNT-2: torch.aten.sin
func.func @keeps_a_result_apart_from_what_backward_reads(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.sin %x : !t -> !t
  %d = torch.aten.mul.Tensor %g, %b {fusecut.origin = "backward"} : !t, !t -> !t
  return %a, %d : !t, !t
}

// CHECK-LABEL: @drops_putting_back_what_is_there
// CHECK-NOT: fusecut.update
// CHECK: return
func.func @drops_putting_back_what_is_there(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %v = "fusecut.view"(%a) : (!t) -> !part
  %no = torch.constant.bool false
  %u_rest = builtin.unrealized_conversion_cast %v, %no : !part, !torch.bool to tuple<!part, !torch.bool>
  %u = "fusecut.update"(%a, %u_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!part, !torch.bool>) -> !t
  %r = torch.aten.cos %u : !t -> !t
  return %r : !t
}

// CHECK-LABEL: @keeps_moving_another_part_there
// CHECK: fusecut.update
func.func @keeps_moving_another_part_there(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %v = "fusecut.view"(%a) {fusecut.layout = ["offset=4"]} : (!t) -> !part
  %no = torch.constant.bool false
  %u_rest = builtin.unrealized_conversion_cast %v, %no : !part, !torch.bool to tuple<!part, !torch.bool>
  %u = "fusecut.update"(%a, %u_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!part, !torch.bool>) -> !t
  %r = torch.aten.cos %u : !t -> !t
  return %r : !t
}

// CHECK-LABEL: @skips_a_copy_that_is_copied_into_a_window
// CHECK-NOT: torch.aten.copy 
// CHECK: return
func.func @skips_a_copy_that_is_copied_into_a_window(%x: !t, %y: !part) -> !t {
  %v = "fusecut.view"(%x) : (!t) -> !part
  %no = torch.constant.bool false
  %c = torch.aten.copy %v, %y, %no : !part, !part, !torch.bool -> !part
  %u_rest = builtin.unrealized_conversion_cast %c, %no : !part, !torch.bool to tuple<!part, !torch.bool>
  %u = "fusecut.update"(%x, %u_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!part, !torch.bool>) -> !t
  return %u : !t
}

// CHECK-LABEL: @keeps_another_op_before_the_window
// CHECK: torch.aten.mul
func.func @keeps_another_op_before_the_window(%x: !t, %y: !part) -> !t {
  %v = "fusecut.view"(%x) : (!t) -> !part
  %c = torch.aten.mul.Tensor %v, %y : !part, !part -> !part
  %no = torch.constant.bool false
  %u_rest = builtin.unrealized_conversion_cast %c, %no : !part, !torch.bool to tuple<!part, !torch.bool>
  %u = "fusecut.update"(%x, %u_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!part, !torch.bool>) -> !t
  return %u : !t
}

// CHECK-LABEL: @merges_an_update_of_a_view_with_its_way_back
// CHECK: "fusecut.update"
// CHECK-NOT: fusecut.update
// CHECK: return
func.func @merges_an_update_of_a_view_with_its_way_back(%x: !t, %y: !torch.vtensor<[2],f32>) -> !t {
  %v = "fusecut.view"(%x) : (!t) -> !part
  %no = torch.constant.bool false
  %i_rest = builtin.unrealized_conversion_cast %y, %no : !torch.vtensor<[2],f32>, !torch.bool to tuple<!torch.vtensor<[2],f32>, !torch.bool>
  %i = "fusecut.update"(%v, %i_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[2]"} : (!part, tuple<!torch.vtensor<[2],f32>, !torch.bool>) -> !part
  %u_rest = builtin.unrealized_conversion_cast %i, %no : !part, !torch.bool to tuple<!part, !torch.bool>
  %u = "fusecut.update"(%x, %u_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!part, !torch.bool>) -> !t
  return %u : !t
}

// CHECK-LABEL: @not_an_update_that_goes_to_another_place
// CHECK-COUNT-2: "fusecut.update"
func.func @not_an_update_that_goes_to_another_place(%x: !t, %y: !torch.vtensor<[2],f32>) -> !t {
  %v = "fusecut.view"(%x) {fusecut.layout = ["offset=4"]} : (!t) -> !part
  %no = torch.constant.bool false
  %i_rest = builtin.unrealized_conversion_cast %y, %no : !torch.vtensor<[2],f32>, !torch.bool to tuple<!torch.vtensor<[2],f32>, !torch.bool>
  %i = "fusecut.update"(%v, %i_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[2]"} : (!part, tuple<!torch.vtensor<[2],f32>, !torch.bool>) -> !part
  %u_rest = builtin.unrealized_conversion_cast %i, %no : !part, !torch.bool to tuple<!part, !torch.bool>
  %u = "fusecut.update"(%x, %u_rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!part, !torch.bool>) -> !t
  return %u : !t
}

!narrow = !torch.vtensor<[4],bf16>
!wide = !torch.vtensor<[4],f32>

// CHECK-LABEL: @a_cast_there_and_back
// CHECK: %[[S:.*]] = torch.aten.sin
// CHECK-NEXT: torch.aten.cos %[[S]]
func.func @a_cast_there_and_back(%x: !narrow {fusecut.layout = "device=cuda:0"}) -> !narrow {
  %f32 = torch.constant.int 6
  %bf16 = torch.constant.int 15
  %n = torch.constant.none
  %no = torch.constant.bool false
  %s = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !narrow -> !narrow
  %a = torch.aten._to_copy %s, %f32, %n, %n, %n, %no, %n {fusecut.layout = ["device=cuda:0"]} : !narrow, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !wide
  %b = torch.aten._to_copy %a, %bf16, %n, %n, %n, %no, %n {fusecut.layout = ["device=cuda:0"]} : !wide, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !narrow
  %c = torch.aten.cos %b {fusecut.layout = ["device=cuda:0"]} : !narrow -> !narrow
  return %c : !narrow
}

// CHECK-LABEL: @a_cast_that_rounds_stays
// CHECK-COUNT-2: torch.aten._to_copy
func.func @a_cast_that_rounds_stays(%x: !wide {fusecut.layout = "device=cuda:0"}) -> !wide {
  %f32 = torch.constant.int 6
  %bf16 = torch.constant.int 15
  %n = torch.constant.none
  %no = torch.constant.bool false
  %s = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !wide -> !wide
  %a = torch.aten._to_copy %s, %bf16, %n, %n, %n, %no, %n {fusecut.layout = ["device=cuda:0"]} : !wide, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !narrow
  %b = torch.aten._to_copy %a, %f32, %n, %n, %n, %no, %n {fusecut.layout = ["device=cuda:0"]} : !narrow, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !wide
  %c = torch.aten.cos %b {fusecut.layout = ["device=cuda:0"]} : !wide -> !wide
  return %c : !wide
}

// CHECK-LABEL: @a_small_recomputed_value_serves_backward
// CHECK-NEXT: %[[A:.*]] = torch.aten.sin
// CHECK-NEXT: torch.aten.mul.Tensor %[[A]], %[[A]]
func.func @a_small_recomputed_value_serves_backward(%x: !t) -> !t {
  %a = torch.aten.sin %x {fusecut.recomputed = true} : !t -> !t
  %b = torch.aten.sin %x : !t -> !t
  %c = torch.aten.mul.Tensor %a, %b : !t, !t -> !t
  return %c : !t
}
