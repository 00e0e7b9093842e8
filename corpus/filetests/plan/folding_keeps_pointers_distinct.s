# The three functions are identical. The new addresses of `first` and `second` become values that the
# program could compare, so these two keep a body each. Only `called` may share one.
#@ link: relocations pie
#@ flags: --pass fold-functions
#@ after: plan
#@ functions: called first second

function main
  call called
  ret
end main

.irp name, called, first, second
function \name
  mov $1, %eax
  ret
end \name
.endr

.data
.p2align 3
  .quad first, second

#@ expect:
# unit called
#   part called, 6 bytes
#     fate: reclaimed
#     treatment: move-labels
#     folded: it has the new body of an identical function
#
# unit first
#   part first, 6 bytes
#     marks: address-taken
#     fate: reclaimed
#     treatment: keep-alignment, move-labels
#     shares its new body with: called
#
# unit second
#   part second, 6 bytes
#     marks: address-taken
#     fate: reclaimed
#     treatment: keep-alignment, move-labels
