// RUN: %opt --order %s | %filecheck %s

!t = !torch.vtensor<[8,8],f32>
!s = !torch.vtensor<[],f32>

// CHECK-LABEL: @recomputation_waits_for_its_user
// CHECK-NEXT: torch.aten.mm
// CHECK-NEXT: torch.aten.sin
// CHECK-NEXT: torch.aten.mm
func.func @recomputation_waits_for_its_user(%x: !t, %g: !t) -> !t {
  %big = torch.aten.sin %x {fusecut.recomputed = true} : !t -> !t
  %a = torch.aten.mm %g, %g : !t, !t -> !t
  %b = torch.aten.mm %big, %a : !t, !t -> !t
  return %b : !t
}

// CHECK-LABEL: @other_ops_keep_their_order
// CHECK-NEXT: torch.aten.sin
// CHECK-NEXT: torch.aten.mm
// CHECK-NEXT: torch.aten.mm
func.func @other_ops_keep_their_order(%x: !t, %g: !t) -> !t {
  %big = torch.aten.sin %x : !t -> !t
  %a = torch.aten.mm %g, %g : !t, !t -> !t
  %b = torch.aten.mm %big, %a : !t, !t -> !t
  return %b : !t
}

// CHECK-LABEL: @what_frees_memory_runs_early
// CHECK-NEXT: torch.aten.sin
// CHECK-NEXT: torch.aten.max
// CHECK-NEXT: torch.aten.mm
func.func @what_frees_memory_runs_early(%x: !t) -> (!t, !s) {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.mm %x, %x : !t, !t -> !t
  %m = torch.aten.max %a : !t -> !s
  return %b, %m : !t, !s
}

// CHECK-LABEL: @not_where_its_operand_lives_on
// CHECK-NEXT: torch.aten.sin
// CHECK-NEXT: torch.aten.mm
// CHECK-NEXT: torch.aten.max
func.func @not_where_its_operand_lives_on(%x: !t) -> (!t, !t, !s) {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.mm %x, %x : !t, !t -> !t
  %m = torch.aten.max %a : !t -> !s
  return %a, %b, %m : !t, !t, !s
}

// CHECK-LABEL: @an_update_waits_for_other_readers
// CHECK: torch.aten.cos
// CHECK: fusecut.update
func.func @an_update_waits_for_other_readers(%x: !t, %v: !t) -> (!t, !t) {
  %false = torch.constant.bool false
  %rest = builtin.unrealized_conversion_cast %v, %false : !t, !torch.bool to tuple<!t, !torch.bool>
  %r = "fusecut.update"(%x, %rest) {fusecut.op = "aten.copy_.default"} : (!t, tuple<!t, !torch.bool>) -> !t
  %old = torch.aten.cos %x : !t -> !t
  return %r, %old : !t, !t
}

// CHECK-LABEL: @a_write_to_an_input_stays_last
// CHECK-NEXT: torch.aten.sin
// CHECK-NEXT: fusecut.write_back
func.func @a_write_to_an_input_stays_last(%x: !t, %v: !t) -> !t {
  %old = torch.aten.sin %x {fusecut.recomputed = true} : !t -> !t
  "fusecut.write_back"(%x, %v) : (!t, !t) -> ()
  return %old : !t
}
