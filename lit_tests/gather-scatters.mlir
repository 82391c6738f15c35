// RUN: %opt --gather-scatters %s | %filecheck %s

!sums = !torch.vtensor<[6],f32>
!terms = !torch.vtensor<[8],f32>
!index = !torch.vtensor<[8],si64>
!indices = !torch.list<optional<vtensor>>
!args = tuple<!indices, !terms, !torch.bool>

// CHECK-LABEL: @sorted
// CHECK-NOT: fusecut.update
// CHECK: torch.aten.index_select %arg1
// CHECK-NOT: fusecut.update
// CHECK: return
func.func @sorted(%start: !sums, %g: !terms) -> !sums {
  %none = torch.constant.none
  %yes = torch.constant.bool true
  %five = torch.constant.int 5
  %eight = torch.constant.int 8
  %n = torch.aten.arange %eight, %none, %none, %none, %none : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !index
  %i = torch.aten.clamp_max %n, %five : !index, !torch.int -> !index
  %l = torch.prim.ListConstruct %i : (!index) -> !indices
  %args = builtin.unrealized_conversion_cast %l, %g, %yes : !indices, !terms, !torch.bool to !args
  %d = "fusecut.update"(%start, %args) {fusecut.op = "aten.index_put_.default"} : (!sums, !args) -> !sums
  return %d : !sums
}

// CHECK-LABEL: @not_positions_from_data
// CHECK-NOT: torch.aten.index_select
// CHECK: fusecut.update
func.func @not_positions_from_data(%start: !sums, %g: !terms, %i: !index) -> !sums {
  %yes = torch.constant.bool true
  %l = torch.prim.ListConstruct %i : (!index) -> !indices
  %args = builtin.unrealized_conversion_cast %l, %g, %yes : !indices, !terms, !torch.bool to !args
  %d = "fusecut.update"(%start, %args) {fusecut.op = "aten.index_put_.default"} : (!sums, !args) -> !sums
  return %d : !sums
}
