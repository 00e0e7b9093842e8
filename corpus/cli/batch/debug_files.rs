//! The separate debug files of a tree follow their binaries.

use anyhow::Result;
use relace_harness::elf::Elf;

use super::changed;
use crate::support::{Desk, at_desk, messages};

/// `id FILE` prints the name that the build id of `FILE` has below `tree`.
const ID: &str = r#"id() {
    name=tree/debug/.build-id/$(readelf -n $1 | sed -nE 's|.*Build ID: (..)|\1/|p')
    mkdir -p ${name%/*}; echo $name; }
"#;

/// Whether gdb finds the lines of `spin` in `out/NAME`, at the address that its symbol now has.
fn is_described(desk: &Desk, name: &str) -> Result<bool> {
    let folder = desk.path("out/debug").display().to_string();
    let said = messages(&mut desk.command(&format!(
        "gdb -batch -iex 'set debug-file-directory {folder}' -ex 'info line spin' out/{name}"
    )))?;
    let old = Elf::read(&desk.path(format!("tree/{name}")))?;
    let (_, rest) = said.split_once("address 0x").unwrap_or_default();
    let address = u64::from_str_radix(rest.split(' ').next().unwrap_or_default(), 16);
    let is_new = address.is_ok_and(|it| old.file_offset(it).is_err());
    Ok(said.contains("lopsided.c") && !said.contains("warning") && is_new)
}

#[test]
fn each_way_of_naming_a_debug_file_leads_to_the_updated_one() -> Result<()> {
    at_desk(&["objcopy", "gdb", "dwz"], |desk| {
        desk.shell(&format!(
            "{ID} mkdir -p tree/bin/.debug tree/debug/bin/in
             for n in 1 2 3; do gcc -O2 -g lopsided.c -Wl,--build-id=0x0${{n}}22334455667788 -o $n; done
             gcc -O2 -g lopsided.c -Wl,--build-id=none -o 4
             dwz -m tree/debug/common -M ../../common 1 2
             split() {{ objcopy --only-keep-debug $1 $3; objcopy -S $4 $1 tree/bin/$2; }}
             split 1 debian $(id 1).debug
             split 2 fedora tree/debug/bin/in/fedora.debug
             ln -s ../../bin/in/fedora.debug $(id 2).debug; ln -s ../../../bin/fedora $(id 2)
             split 3 first tree/bin/both.dbg --add-gnu-debuglink=tree/bin/both.dbg
             cp tree/bin/first tree/bin/second
             split 4 linked tree/bin/.debug/linked.dbg --add-gnu-debuglink=tree/bin/.debug/linked.dbg
             chmod 600 tree/bin/.debug/linked.dbg"
        ))?;
        let line = "relace batch tree -o out -lite=0";
        desk.run(line)?;
        for name in ["debian", "fedora", "first", "second", "linked"] {
            assert!(is_described(desk, &format!("bin/{name}"))?, "{name}");
        }
        desk.shell(&format!(
            "{ID} new=$(id out/bin/fedora); rmdir ${{new%/*}} 2>/dev/null || :
             cmp out/${{new#tree/}} out/bin/fedora; cmp tree/debug/common out/debug/common
             test $(find out/debug/.build-id ! -type d | wc -l) = 3
             test $(stat -c %a out/bin/.debug/linked.dbg) = 600"
        ))?;
        let inodes = || desk.run("find out -type f -printf %i,");
        let before = inodes()?;
        desk.run(line)?;
        assert_eq!(inodes()?, before);

        // Binaries that are only copied get their old debug files back.
        desk.write("m.toml", "[[files]]\npattern = '*'\nskip = true")?;
        desk.run(&format!("{line} --manifest m.toml"))?;
        assert_eq!(changed(desk)?, [""; 0]);
        Ok(())
    })
}
