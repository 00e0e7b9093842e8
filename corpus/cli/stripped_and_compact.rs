//! Inputs that keep their evidence elsewhere or in another form.

use anyhow::Result;

use crate::support::at_desk;

#[test]
fn kept_relocations_in_the_compact_form_count_as_any_others() -> Result<()> {
    at_desk(&["clang", "ld.lld", "llvm-readelf"], |desk| {
        desk.run("clang -O2 -fuse-ld=lld -Wl,-q -Wa,--crel,--allow-experimental-crel lopsided.c -o compact")?;
        assert!(desk.run("llvm-readelf -S compact")?.contains(".crel.text"));
        desk.run("relace compact -o out -lite=0 -reorder-blocks=reverse -trap-old-code --verify --report report.json")?;
        assert_eq!(desk.reported("main")?.fate, "reclaimed");
        assert_eq!(desk.run("./out")?, desk.run("./compact")?);
        Ok(())
    })
}

#[test]
fn a_debug_file_names_a_stripped_files_functions_in_profiles_and_reports() -> Result<()> {
    at_desk(&["objcopy", "strip"], |desk| {
        desk.build("-g -o named")?;
        desk.train("named")?;
        desk.run("relace merge counts -o named.fdata")?;
        desk.shell("objcopy --only-keep-debug named app.debug; strip named -o stripped")?;
        desk.run(
            "relace stripped -o out --debug-file app.debug -data named.fdata --report report.json",
        )?;
        let main = desk.reported("main")?;
        assert!(main.count == 1 && main.output_address.is_some(), "{main:?}");
        assert_eq!(desk.run("./out")?, desk.run("./stripped")?);
        Ok(())
    })
}
