// RUN: %opt --form-matmuls --tile %s | %filecheck %s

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

!hidden = !torch.vtensor<[2048,256],f32>
!words = !torch.vtensor<[256,50000],f32>
!logits = !torch.vtensor<[2048,50000],f32>

// CHECK-LABEL: @forward
// CHECK: "fusecut.matmul"{{.*}}[1024,50000]
// CHECK: %[[A:.*]] = torch.aten.amax
// CHECK: "fusecut.matmul"{{.*}}[1024,50000]
// CHECK: %[[B:.*]] = torch.aten.amax
// CHECK: torch.prim.ListConstruct %[[A]], %[[B]]
// CHECK: torch.aten.cat
// The second layer's maximum runs across its rows.
// CHECK: "fusecut.matmul"{{.*}}[2048,50000]
func.func @forward(%x: !hidden, %w: !words, %v: !words) -> (!torch.vtensor<[2048],f32>, !torch.vtensor<[50000],f32>) {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %no = torch.constant.bool false
  %rows = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %columns = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %h = torch.aten.mm %x, %w : !hidden, !words -> !logits
  %y = torch.aten.amax %h, %columns, %no : !logits, !torch.list<int>, !torch.bool -> !torch.vtensor<[2048],f32>
  %g = torch.aten.mm %x, %v : !hidden, !words -> !logits
  %z = torch.aten.amax %g, %rows, %no : !logits, !torch.list<int>, !torch.bool -> !torch.vtensor<[50000],f32>
  return %y, %z : !torch.vtensor<[2048],f32>, !torch.vtensor<[50000],f32>
}
