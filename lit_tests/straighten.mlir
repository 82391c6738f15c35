// RUN: %opt --straighten %s | %filecheck %s

!rows = !torch.vtensor<[4,8],f32>

// CHECK-LABEL: @among_contiguous_tensors
// CHECK-NOT: torch.aten.mul.Tensor{{.*}}strides=[1, 4]
// CHECK: return
func.func @among_contiguous_tensors(%x: !rows {fusecut.layout = "strides=[1, 4]"}, %y: !rows) -> !rows {
  %a = torch.aten.mul.Tensor %x, %y {fusecut.layout = ["strides=[1, 4]"]} : !rows, !rows -> !rows
  %b = torch.aten.mul.Tensor %y, %a : !rows, !rows -> !rows
  return %b : !rows
}

// CHECK-LABEL: @not_among_transposed_ones
// CHECK: torch.aten.sin{{.*}}strides=[1, 4]
func.func @not_among_transposed_ones(%x: !rows {fusecut.layout = "strides=[1, 4]"}, %y: !rows) -> !rows {
  %a = torch.aten.sin %x {fusecut.layout = ["strides=[1, 4]"]} : !rows -> !rows
  %b = torch.aten.mul.Tensor %a, %y {fusecut.layout = ["strides=[1, 4]"]} : !rows, !rows -> !rows
  return %b : !rows
}

// CHECK-LABEL: @not_a_result
// CHECK: torch.aten.mul.Tensor %arg0, %arg1{{.*}}strides=[1, 4]
func.func @not_a_result(%x: !rows {fusecut.layout = "strides=[1, 4]"}, %y: !rows) -> (!rows, !rows) {
  %a = torch.aten.mul.Tensor %x, %y {fusecut.layout = ["strides=[1, 4]"]} : !rows, !rows -> !rows
  %b = torch.aten.mul.Tensor %y, %a : !rows, !rows -> !rows
  return %a, %b : !rows, !rows
}
