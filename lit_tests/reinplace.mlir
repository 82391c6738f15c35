// RUN: %opt --lower-functionalization --reinplace %s | %filecheck %s

!t = !torch.vtensor<[8],f32>

// CHECK-LABEL: @dead_temporary
// CHECK-NEXT: %[[A:.*]] = torch.aten.sin
// CHECK-NEXT: "fusecut.call"(%[[A]])
func.func @dead_temporary(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %r = "fusecut.call"(%a) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 0>} : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @not_one_that_is_read_later
// CHECK: fusecut.clone{{.*}}the old value is read later
func.func @not_one_that_is_read_later(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %r = "fusecut.call"(%a) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 0>} : (!t) -> !t
  %b = torch.aten.mul.Tensor %a, %r : !t, !t -> !t
  return %b : !t
}

// CHECK-LABEL: @not_one_that_is_returned
// CHECK: fusecut.clone{{.*}}the old value is returned
func.func @not_one_that_is_returned(%x: !t) -> (!t, !t) {
  %a = torch.aten.sin %x : !t -> !t
  %r = "fusecut.call"(%a) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 0>} : (!t) -> !t
  return %a, %r : !t, !t
}

// CHECK-LABEL: @input_that_is_written_back
// CHECK-NEXT: "fusecut.call"(%arg0)
// CHECK-NEXT: return
func.func @input_that_is_written_back(%x: !t) {
  %r = "fusecut.call"(%x) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 0>} : (!t) -> !t
  "fusecut.write_back"(%x, %r) : (!t, !t) -> ()
  return
}

// CHECK-LABEL: @not_an_input_that_must_survive
// CHECK-NEXT: fusecut.clone{{.*}}its operand is an input
func.func @not_an_input_that_must_survive(%x: !t) -> !t {
  %r = "fusecut.call"(%x) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 0>} : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @not_a_write_back_of_another_value
// CHECK: fusecut.write_back{{.*}}not made in place
func.func @not_a_write_back_of_another_value(%x: !t, %y: !t) {
  %a = torch.aten.sin %y : !t -> !t
  "fusecut.write_back"(%x, %a) : (!t, !t) -> ()
  return
}
