// RUN: %opt --lower-functionalization %s | %filecheck %s

!t = !torch.vtensor<[8],f32>

// CHECK-LABEL: @update
// CHECK: %[[COPY:.*]] = "fusecut.clone"(%arg0) :
// CHECK: "fusecut.update"(%[[COPY]], {{.*}}fusecut.writes = array<i64: 0>
func.func @update(%x: !t, %v: !torch.vtensor<[4],f32>) -> !t {
  %false = torch.constant.bool false
  %rest = builtin.unrealized_conversion_cast %v, %false : !torch.vtensor<[4],f32>, !torch.bool to tuple<!torch.vtensor<[4],f32>, !torch.bool>
  %r = "fusecut.update"(%x, %rest) {fusecut.op = "aten.copy_.default", fusecut.window = "sizes=[4]"} : (!t, tuple<!torch.vtensor<[4],f32>, !torch.bool>) -> !t
  return %r : !t
}

// CHECK-LABEL: @update_of_every_element_copies_nothing
// CHECK: "fusecut.clone"(%arg0) {fusecut.overwritten = true}
func.func @update_of_every_element_copies_nothing(%x: !t, %v: !t) -> !t {
  %false = torch.constant.bool false
  %rest = builtin.unrealized_conversion_cast %v, %false : !t, !torch.bool to tuple<!t, !torch.bool>
  %r = "fusecut.update"(%x, %rest) {fusecut.op = "aten.copy_.default"} : (!t, tuple<!t, !torch.bool>) -> !t
  return %r : !t
}

// CHECK-LABEL: @call_that_updates_an_operand
// CHECK-NEXT: %[[COPY:.*]] = "fusecut.clone"(%arg1)
// CHECK-NEXT: "fusecut.call"(%arg0, %[[COPY]]) {{.*}}fusecut.writes = array<i64: 1>
func.func @call_that_updates_an_operand(%x: !t, %y: !t) -> !t {
  %r = "fusecut.call"(%x, %y) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 1>} : (!t, !t) -> !t
  return %r : !t
}

// CHECK-LABEL: @not_a_pure_call
// CHECK-NEXT: "fusecut.call"(%arg0, %arg1)
func.func @not_a_pure_call(%x: !t, %y: !t) -> !t {
  %r = "fusecut.call"(%x, %y) {fusecut.object = 0, fusecut.name = "f"} : (!t, !t) -> !t
  return %r : !t
}
