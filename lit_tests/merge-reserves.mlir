// RUN: %opt --thread-rng --merge-reserves %s | %filecheck %s

!t = !torch.vtensor<[8],f32>
!mask = !torch.vtensor<[8],i1>

// CHECK-LABEL: @one_after_the_other
// CHECK: %[[STATE:.*]] = "fusecut.reserve"(%int8)
// CHECK-NOT: fusecut.reserve
// CHECK: %[[SKIPPED:.*]] = "fusecut.counter"() {fusecut.value = 4
// CHECK-NEXT: "fusecut.draw"(%[[STATE]], {{.*}}, %[[SKIPPED]], %int1)
func.func @one_after_the_other(%x: !t) -> !t {
  %p = torch.constant.float 5.000000e-01
  %true = torch.constant.bool true
  %a:2 = torch.operator "torch.aten.native_dropout"(%x, %p, %true) {fusecut.threads = 512, fusecut.width = 4, fusecut.unit = 4} : (!t, !torch.float, !torch.bool) -> (!t, !mask)
  %b:2 = torch.operator "torch.aten.native_dropout"(%a#0, %p, %true) {fusecut.threads = 512, fusecut.width = 4, fusecut.unit = 4} : (!t, !torch.float, !torch.bool) -> (!t, !mask)
  return %b#0 : !t
}

// CHECK-LABEL: @not_past_another_draw
// CHECK: "fusecut.reserve"(%int4)
// CHECK: poisson
// CHECK: "fusecut.reserve"(%int4)
func.func @not_past_another_draw(%x: !t) -> !t {
  %p = torch.constant.float 5.000000e-01
  %true = torch.constant.bool true
  %none = torch.constant.none
  %a:2 = torch.operator "torch.aten.native_dropout"(%x, %p, %true) {fusecut.threads = 512, fusecut.width = 4, fusecut.unit = 4} : (!t, !torch.float, !torch.bool) -> (!t, !mask)
  %r = torch.operator "torch.aten.poisson"(%a#0, %none) : (!t, !torch.none) -> !t
  %b:2 = torch.operator "torch.aten.native_dropout"(%r, %p, %true) {fusecut.threads = 512, fusecut.width = 4, fusecut.unit = 4} : (!t, !torch.float, !torch.bool) -> (!t, !mask)
  return %b#0 : !t
}
