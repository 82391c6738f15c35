// RUN: %opt --form-matmuls --chunk-activations %s | %filecheck %s

!narrow = !torch.vtensor<[8192,256],f32>
!wide = !torch.vtensor<[8192,1024],f32>
!up = !torch.vtensor<[256,1024],f32>
!down = !torch.vtensor<[1024,256],f32>

// CHECK-LABEL: @an_mlp
// CHECK-COUNT-2: torch.aten.relu {{.*}}[4096,1024]
// CHECK: %[[Y:.*]] = torch.aten.cat
// CHECK-NEXT: return %[[Y]]
func.func @an_mlp(%x: !narrow, %w: !up, %v: !down) -> !narrow attributes {fusecut.row_chunks = 2 : i64} {
  %h = torch.aten.mm %x, %w : !narrow, !up -> !wide
  %a = torch.aten.relu %h : !wide -> !wide
  %y = torch.aten.mm %a, %v : !wide, !down -> !narrow
  return %y : !narrow
}

// CHECK-LABEL: @not_if_a_wide_value_is_saved
// CHECK-NOT: 4096
// CHECK: return
func.func @not_if_a_wide_value_is_saved(%x: !narrow, %w: !up, %v: !down) -> (!narrow, !wide) attributes {fusecut.row_chunks = 2 : i64} {
  %h = torch.aten.mm %x, %w : !narrow, !up -> !wide
  %a = torch.aten.relu %h : !wide -> !wide
  %y = torch.aten.mm %a, %v : !wide, !down -> !narrow
  return %y, %h : !narrow, !wide
}
