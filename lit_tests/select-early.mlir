// RUN: %opt --select-early %s | %filecheck %s

!rows = !torch.vtensor<[4,64],f32>
!column = !torch.vtensor<[4,1],f32>

// CHECK-LABEL: @one_element_of_each_row
// CHECK: %[[G:.*]] = torch.aten.gather %arg0
// CHECK-NEXT: %[[R:.*]] = torch.aten.sub.Tensor %[[G]], %arg1
// CHECK-NEXT: return %[[R]]
func.func @one_element_of_each_row(%x: !rows, %m: !column, %i: !torch.vtensor<[4,1],si64>) -> !column {
  %one = torch.constant.int 1
  %no = torch.constant.bool false
  %y = torch.aten.sub.Tensor %x, %m, %one : !rows, !column, !torch.int -> !rows
  %r = torch.aten.gather %y, %one, %i, %no : !rows, !torch.int, !torch.vtensor<[4,1],si64>, !torch.bool -> !column
  return %r : !column
}

// CHECK-LABEL: @not_a_whole_row
// CHECK: %[[Y:.*]] = torch.aten.sub.Tensor %arg0
// CHECK-NEXT: torch.aten.gather %[[Y]]
func.func @not_a_whole_row(%x: !rows, %m: !column, %i: !torch.vtensor<[4,64],si64>) -> !rows {
  %one = torch.constant.int 1
  %no = torch.constant.bool false
  %y = torch.aten.sub.Tensor %x, %m, %one : !rows, !column, !torch.int -> !rows
  %r = torch.aten.gather %y, %one, %i, %no : !rows, !torch.int, !torch.vtensor<[4,64],si64>, !torch.bool -> !rows
  return %r : !rows
}
