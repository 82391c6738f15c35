// RUN: %opt --form-matmuls %s | %filecheck %s

!m = !torch.vtensor<[8,8],f32>
!row = !torch.vtensor<[8],f32>
!batch = !torch.vtensor<[2,8,8],f32>

// CHECK-LABEL: @with_a_bias_and_with_batches
// CHECK: %[[NONE:.*]] = torch.constant.none
// CHECK: "fusecut.matmul"(%arg0, %arg1, %arg2)
// CHECK: "fusecut.matmul"(%arg3, %arg3, %[[NONE]])
func.func @with_a_bias_and_with_batches(%x: !m, %w: !m, %b: !row, %p: !batch) -> (!m, !batch) {
  %one = torch.constant.int 1
  %y = torch.aten.addmm %b, %x, %w, %one, %one : !row, !m, !m, !torch.int, !torch.int -> !m
  %z = torch.aten.bmm %p, %p : !batch, !batch -> !batch
  return %y, %z : !m, !batch
}

// CHECK-LABEL: @not_with_a_factor
// CHECK: torch.aten.addmm
func.func @not_with_a_factor(%x: !m, %w: !m, %b: !row) -> !m {
  %one = torch.constant.int 1
  %zero = torch.constant.int 0
  %y = torch.aten.addmm %b, %x, %w, %zero, %one : !row, !m, !m, !torch.int, !torch.int -> !m
  return %y : !m
}
