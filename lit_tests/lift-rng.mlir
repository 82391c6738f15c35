// RUN: %opt --lift-rng %s | %filecheck %s

!t = !torch.vtensor<[8],f32>

// CHECK-LABEL: @placeholder_becomes_an_argument
// CHECK-SAME: %arg1: !fusecut.rng {fusecut.role = "rng"}
// CHECK-NOT: fusecut.rng_state
// CHECK: "fusecut.draw"(%arg1,
func.func @placeholder_becomes_an_argument(%x: !t) -> !t {
  %state = "fusecut.rng_state"() : () -> !fusecut.rng
  %counter = "fusecut.counter"() {fusecut.value = 0} : () -> !torch.int
  %r = "fusecut.draw"(%state, %counter) {fusecut.distribution = "uniform"} : (!fusecut.rng, !torch.int) -> !t
  return %r : !t
}

// CHECK-LABEL: @saved_state_stays_as_it_is
// CHECK-SAME: (%arg0: !fusecut.rng) ->
func.func @saved_state_stays_as_it_is(%state: !fusecut.rng) -> !t {
  %counter = "fusecut.counter"() {fusecut.value = 0} : () -> !torch.int
  %r = "fusecut.draw"(%state, %counter) {fusecut.distribution = "uniform"} : (!fusecut.rng, !torch.int) -> !t
  return %r : !t
}
