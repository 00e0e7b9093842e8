# In each function one block never ran. That of `large` goes to a cold fragment. That of `small` has
# fewer than 16 bytes, so the longer branch to another fragment would cost more than it frees.
#@ link: relocations pie
#@ flags: -split-functions
#@ profile: <main> <large> 0 100
#@ profile: <.Lsecond> <small> 0 100
#@ profile: <.Llarge_branch> <.Llarge_done> 0 100
#@ profile: <.Lsmall_branch> <.Lsmall_done> 0 100
#@ after: transform
#@ functions: large small

function main
  call large
.Lsecond:
  call small
  ret
end main

function large
  test %edi, %edi
.Llarge_branch:
  jz .Llarge_done
  .rept 4
  mov $1, %eax
  .endr
.Llarge_done:
  ret
end large

function small
  test %edi, %edi
.Lsmall_branch:
  jz .Lsmall_done
  mov $1, %eax
.Lsmall_done:
  ret
end small

#@ expect:
# unit large
#   part large, 25 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of large, hot: b0 b2
#   b0 large, 2 bytes, start, count 100
#     exit: if condition 4 to b2 (100), else to b1 (0)
#     emitted as: inverted branch to b1
#   b2 large+0x18, 1 byte, count 100
#     +0x18 return
#     exit: return
#   fragment 1 of large, cold: b1
#   b1 large+0x4, 20 bytes, count 0
#     exit: fall through to b2 (0)
#     emitted as: jump to b2
#
# unit small
#   part small, 10 bytes
#     fate: reclaimed
#     treatment: move-labels
#   fragment 0 of small, hot: b0 b1 b2
#   b0 small, 2 bytes, start, count 100
#     exit: if condition 4 to b2 (100), else to b1 (0)
#     emitted as: branch to b2
#   b1 small+0x4, 5 bytes, count 0
#     exit: fall through to b2 (0)
#   b2 small+0x9, 1 byte, count 100
#     +0x9 return
#     exit: return
