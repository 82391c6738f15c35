// RUN: %opt --thread-rng --min-cut %s | %filecheck %s

!t = !torch.vtensor<[8,8],f32>
!i = !torch.int
!in = tuple<!t, !i>
!back = tuple<!t, !i, !t>

// Two calls share one pair of functions. The first saves its matmul. The second is checkpointed, and runs again.
// CHECK-LABEL: func.func @forward
// CHECK: %[[FIRST:.*]]:2 = "fusecut.invoke"({{.*}}callee = @region_forward_saving
// CHECK: %[[SECOND:.*]] = "fusecut.invoke"({{.*}}callee = @region,
// CHECK-NEXT: return %[[SECOND]], %arg0, %[[FIRST]]#0, %[[FIRST]]#1 :
// CHECK-LABEL: func.func @backward
// CHECK: callee = @region_forward_saving{{.*}}fusecut.recomputed
// CHECK: callee = @region_backward
// CHECK: callee = @region_backward
// CHECK-NOT: func.func @region_gradient
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %first = "fusecut.counter"() {fusecut.value = 0} : () -> !i
  %0 = builtin.unrealized_conversion_cast %x, %first : !t, !i to !in
  %y = "fusecut.invoke"(%0) {fusecut.callee = @region, fusecut.path = 1} : (!in) -> !t
  %second = "fusecut.counter"() {fusecut.value = 1} : () -> !i
  %1 = builtin.unrealized_conversion_cast %y, %second : !t, !i to !in
  %z = "fusecut.invoke"(%1) {fusecut.callee = @region, fusecut.path = 1, fusecut.policy = "must_recompute"} : (!in) -> !t
  %2 = builtin.unrealized_conversion_cast %y, %second, %g : !t, !i, !t to !back
  %dy = "fusecut.invoke"(%2) {fusecut.callee = @region_gradient, fusecut.path = 1, fusecut.origin = "backward"} : (!back) -> !t
  %3 = builtin.unrealized_conversion_cast %x, %first, %dy : !t, !i, !t to !back
  %dx = "fusecut.invoke"(%3) {fusecut.callee = @region_gradient, fusecut.path = 1, fusecut.origin = "backward"} : (!back) -> !t
  return %z, %dx : !t, !t
}

func.func @region(%x: !t, %path: !i) -> !t {
  %a = torch.aten.mm %x, %x : !t, !t -> !t
  %y = torch.aten.sin %a : !t -> !t
  return %y : !t
}

func.func @region_gradient(%x: !t, %path: !i, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.mm %x, %x : !t, !t -> !t
  %y = torch.aten.sin %a : !t -> !t
  %b = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  %dx = torch.aten.mm %b, %x {fusecut.origin = "backward"} : !t, !t -> !t
  return %y, %dx : !t, !t
}
