// RUN: %opt --simplify %s | %filecheck %s

!t = !torch.vtensor<[8],f32>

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
func.func @keeps_a_recomputation(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.sin %x {fusecut.recomputed = true} : !t -> !t
  %c = torch.aten.mul.Tensor %a, %b : !t, !t -> !t
  return %c : !t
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
