// RUN: %opt --form-matmuls --align-matmuls %s | %filecheck %s

!x = !torch.vtensor<[8192,768],bf16>
!w = !torch.vtensor<[768,50257],bf16>
!y = !torch.vtensor<[8192,50257],bf16>

// CHECK-LABEL: @a_kernel_reads_the_padded_result
// CHECK: %[[P:.*]] = torch.aten.constant_pad_nd {{.*}}[768,50304]
// CHECK-NEXT: %[[Z:.*]] = "fusecut.matmul"(%{{.*}}, %[[P]]
// CHECK-NEXT: %[[Y:.*]] = "fusecut.view"(%[[Z]]) {{.*}}strides=[50304, 1]
// CHECK-NEXT: torch.aten.sin %[[Y]]
func.func @a_kernel_reads_the_padded_result(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> !y {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  %s = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !y -> !y
  return %s : !y
}

// CHECK-LABEL: @the_caller_gets_a_copy
// CHECK: %[[Y:.*]] = "fusecut.view"
// CHECK: %[[C:.*]] = torch.aten.clone %[[Y]]
// CHECK: return %[[C]]
func.func @the_caller_gets_a_copy(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> (!y, !y) {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  %s = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !y -> !y
  return %y, %s : !y, !y
}

// CHECK-LABEL: @in_blocks_if_only_the_caller_reads_it
// CHECK: torch.aten.empty_strided
// CHECK-COUNT-16: "fusecut.matmul"{{.*}} -> !torch.vtensor<[512,50304],bf16>
// CHECK: %[[LAST:.*]] = "fusecut.update"
// CHECK-NEXT: return %[[LAST]]
func.func @in_blocks_if_only_the_caller_reads_it(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> !y {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  return %y : !y
}

// CHECK-LABEL: @not_on_a_cpu
// CHECK-NEXT: torch.constant.none
// CHECK-NEXT: "fusecut.matmul"
// CHECK-NEXT: return
func.func @not_on_a_cpu(%x: !x, %w: !w) -> !y {
  %y = torch.aten.mm %x, %w : !x, !w -> !y
  return %y : !y
}

!sums = !torch.vtensor<[8192,1],bf16>
!v = !torch.vtensor<[50257,768],bf16>
!few = !torch.vtensor<[8,768],bf16>
!scores = !torch.vtensor<[8,50257],bf16>

// CHECK-LABEL: @the_row_sums_that_go_into_a_padded_operand
// CHECK: torch.aten.sum.dim_IntList {{.*}}[8192,50304]
func.func @the_row_sums_that_go_into_a_padded_operand(%g: !y {fusecut.layout = "device=cuda:0"}, %v: !v {fusecut.layout = "device=cuda:0"}) -> !x {
  %one = torch.constant.int 1
  %last = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %s = torch.aten.sum.dim_IntList %g, %last, %yes, %none {fusecut.layout = ["device=cuda:0"]} : !y, !torch.list<int>, !torch.bool, !torch.none -> !sums
  %d = torch.aten.mul.Tensor %g, %s {fusecut.layout = ["device=cuda:0"]} : !y, !sums -> !y
  %r = torch.aten.mm %d, %v {fusecut.layout = ["device=cuda:0"]} : !y, !v -> !x
  return %r : !x
}

// CHECK-LABEL: @not_the_row_sums_of_another_result
// CHECK: torch.aten.sum.dim_IntList %arg0
// CHECK: torch.aten.constant_pad_nd
func.func @not_the_row_sums_of_another_result(%g: !y {fusecut.layout = "device=cuda:0"}, %v: !v {fusecut.layout = "device=cuda:0"}) -> (!x, !sums) {
  %one = torch.constant.int 1
  %last = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %yes = torch.constant.bool true
  %none = torch.constant.none
  %s = torch.aten.sum.dim_IntList %g, %last, %yes, %none {fusecut.layout = ["device=cuda:0"]} : !y, !torch.list<int>, !torch.bool, !torch.none -> !sums
  %d = torch.aten.sin %g {fusecut.layout = ["device=cuda:0"]} : !y -> !y
  %r = torch.aten.mm %d, %v {fusecut.layout = ["device=cuda:0"]} : !y, !v -> !x
  return %r, %s : !x, !sums
}

// CHECK-LABEL: @not_a_stored_weight_for_few_rows
// CHECK-NOT: constant_pad_nd
// CHECK: return
func.func @not_a_stored_weight_for_few_rows(%x: !few {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> !scores {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !few, !w -> !scores
  %s = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !scores -> !scores
  return %s : !scores
}
