# `leaf_a` and `leaf_b` are identical. `outer_a` and `outer_b` differ only in which of those they call,
# so a second round folds them too. A shared body has the counts of both its functions: 10 + 5.
#@ link: relocations pie
#@ flags: -reorder-blocks=none --pass fold-functions
#@ profile: <main> <outer_a> 0 10
#@ profile: <.Lsecond> <outer_b> 0 5
#@ profile: <outer_a> <leaf_a> 0 10
#@ profile: <outer_b> <leaf_b> 0 5
#@ after: transform
#@ functions: outer_a outer_b leaf_a leaf_b

function main
  call outer_a
.Lsecond:
  call outer_b
  ret
end main

.irp suffix, a, b
function outer_\suffix
  call leaf_\suffix
  ret
end outer_\suffix

function leaf_\suffix
  mov $1, %eax
  ret
end leaf_\suffix
.endr

#@ expect:
# unit outer_a
#   part outer_a, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#     shares its new body with: outer_b
#   fragment 0 of outer_a, hot: b0
#   b0 outer_a, 6 bytes, start, count 15
#     +0x0 call leaf_a
#     +0x5 return
#     exit: return
#
# unit leaf_a
#   part leaf_a, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#     shares its new body with: leaf_b
#   fragment 0 of leaf_a, hot: b0
#   b0 leaf_a, 6 bytes, start, count 15
#     +0x5 return
#     exit: return
#
# unit outer_b
#   part outer_b, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#     folded: it has the new body of an identical function
#
# unit leaf_b
#   part leaf_b, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#     folded: it has the new body of an identical function
