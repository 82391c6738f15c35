// RUN: %opt --thread-rng %s | %filecheck %s
// RUN: %opt --thread-rng --eager-random %s | %filecheck %s --check-prefix=EAGER

// EAGER-NOT: fusecut.draw
// EAGER: torch.aten.rand
// EAGER-NOT: fusecut.draw

!t = !torch.vtensor<[8],f32>
!n = !torch.none

// CHECK-LABEL: @one_state_and_a_counter_each
// CHECK: %[[STATE:.*]] = "fusecut.rng_state"
// CHECK-NEXT: %[[FIRST:.*]] = "fusecut.counter"() {fusecut.value = 0
// CHECK-NEXT: "fusecut.draw"(%[[STATE]], %[[FIRST]]) {fusecut.distribution = "uniform"}
// CHECK-NEXT: %[[SECOND:.*]] = "fusecut.counter"() {fusecut.value = 1
// CHECK-NEXT: "fusecut.draw"(%[[STATE]], %[[SECOND]]) {fusecut.distribution = "normal"}
func.func @one_state_and_a_counter_each() -> (!t, !t) {
  %n = torch.constant.none
  %eight = torch.constant.int 8
  %size = torch.prim.ListConstruct %eight : (!torch.int) -> !torch.list<int>
  %a = torch.aten.rand %size, %n, %n, %n, %n : !torch.list<int>, !n, !n, !n, !n -> !t
  %b = torch.aten.randn %size, %n, %n, %n, %n : !torch.list<int>, !n, !n, !n, !n -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @leaves_a_dtype_that_kernels_lack
// CHECK-NOT: fusecut.rng_state
// CHECK: torch.aten.rand
func.func @leaves_a_dtype_that_kernels_lack() -> !torch.vtensor<[8],complex<f32>> {
  %n = torch.constant.none
  %eight = torch.constant.int 8
  %complex = torch.constant.int 9
  %size = torch.prim.ListConstruct %eight : (!torch.int) -> !torch.list<int>
  %a = torch.aten.rand %size, %complex, %n, %n, %n : !torch.list<int>, !torch.int, !n, !n, !n -> !torch.vtensor<[8],complex<f32>>
  return %a : !torch.vtensor<[8],complex<f32>>
}
