// RUN: %opt --align-products %s | %filecheck %s

!x = !torch.vtensor<[8192,768],bf16>
!w = !torch.vtensor<[768,50257],bf16>
!y = !torch.vtensor<[8192,50257],bf16>

// CHECK-LABEL: @a_kernel_reads_the_padded_result
// CHECK: %[[P:.*]] = torch.aten.constant_pad_nd {{.*}}[768,50304]
// CHECK-NEXT: %[[Z:.*]] = torch.aten.mm %{{.*}}, %[[P]]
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
// CHECK-COUNT-16: torch.aten.mm {{.*}} -> !torch.vtensor<[512,50304],bf16>
// CHECK: %[[LAST:.*]] = "fusecut.update"
// CHECK-NEXT: return %[[LAST]]
func.func @in_blocks_if_only_the_caller_reads_it(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> !y {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  return %y : !y
}

// CHECK-LABEL: @not_on_a_cpu
// CHECK-NEXT: torch.aten.mm
// CHECK-NEXT: return
func.func @not_on_a_cpu(%x: !x, %w: !w) -> !y {
  %y = torch.aten.mm %x, %w : !x, !w -> !y
  return %y : !y
}
