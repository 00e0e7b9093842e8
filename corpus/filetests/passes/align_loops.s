# Padding runs each time that a loop is entered. The first loop goes round 100 times for each entry, and
# is aligned. The second goes round only twice, which would not pay for the padding.
#@ link: relocations pie
#@ flags: -reorder-blocks=none --pass align-loops
#@ profile: <_start> <main> 0 1000
#@ profile: <.Llong_branch> <.Llong> 0 99000
#@ profile: <.Llong_branch> <.Lshort> 0 1000
#@ profile: <.Lshort_branch> <.Lshort> 0 1000
#@ profile: <.Lshort_branch> <.Ldone> 0 1000
#@ after: transform
#@ functions: main

function main
  mov $100, %eax
.Llong:
  dec %eax
.Llong_branch:
  jnz .Llong
.Lshort:
  dec %edi
.Lshort_branch:
  jnz .Lshort
.Ldone:
  ret
end main

#@ expect:
# unit main
#   part main, 14 bytes
#     fate: reclaimed
#     treatment: move-labels
#   changes by align-loops: 1
#   fragment 0 of main, hot: b0 b1 b2 b3
#     aligned loop: b1
#   b0 main, 5 bytes, start, count 1000
#     exit: fall through to b1 (1000)
#   b1 main+0x5, 2 bytes, count 100000
#     exit: if condition 5 to b1 (99000), else to b2 (1000)
#     emitted as: branch to b1
#   b2 main+0x9, 2 bytes, count 2000
#     exit: if condition 5 to b2 (1000), else to b3 (1000)
#     emitted as: branch to b2
#   b3 main+0xd, 1 byte, count 1000
#     +0xd return
#     exit: return
