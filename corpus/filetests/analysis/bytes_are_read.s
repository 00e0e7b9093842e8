# `main` loads from the address of `checked`, so the old bytes of `checked` must stay as they are,
# with no jump over its entry, and its address must not change. The address of `stored` is only
# stored, which demands nothing more than that it be known as a value.
#@ link: relocations pie
#@ after: analysis
#@ functions: checked stored

function main
  lea stored(%rip), %rax
  mov %rax, callback(%rip)
  lea checked(%rip), %rax
  movzbl 1(%rax), %eax
  ret
end main

function checked
  mov $1, %eax
  ret
end checked

.p2align 7    # Evenly spaced small functions would be taken for a row of stubs, and all be held.
function stored
  mov $2, %eax
  ret
end stored

.bss
.p2align 3
callback: .zero 8
end_data callback

#@ expect:
# unit checked
#   part checked, 6 bytes
#     marks: address-taken, address-held, body-needed, entry-kept, unpatched, labels-held, computed-with
#   b0 checked, 6 bytes, start
#     +0x5 return
#     exit: return
#
# unit stored
#   part stored, 6 bytes
#     marks: address-taken
#   b0 stored, 6 bytes, start
#     +0x5 return
#     exit: return
