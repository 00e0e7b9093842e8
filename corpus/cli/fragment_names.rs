//! The names of fragments, in a separate debug file and in what `relace map` answers.

use anyhow::Result;
use relace_harness::elf::Elf;

use crate::map::ask;
use crate::support::{Desk, at_empty_desk};

/// Two functions with a block that seldom runs and one that never does, and a part that GCC splits off.
const SOURCE: &str = r#"
#include <stdlib.h>
volatile int sink[8];
#define STORE(n) for (int i = 0; i < 8; i++) sink[i] = n
#define BODY { \
    if (n % 4096 == 7) { _Pragma("GCC unroll 8") STORE(n); return 1; } \
    if (n == -5) { _Pragma("GCC unroll 8") STORE(3); return 2; } \
    return 0; }
__attribute__((noipa)) static int hidden(int n) BODY
__attribute__((noipa)) int shown(int n) BODY
int main(void) {
    int sum = 0;
    for (int n = 0; n < 20000; n++) sum += hidden(n) + shown(n);
    if (sum != 10) abort();
}
"#;
const FRAGMENTS: [&str; 4] = ["hidden.warm", "hidden.cold", "shown.warm", "shown.cold"];

fn split_three_ways(desk: &Desk, flags: &str) -> Result<()> {
    desk.train("app")?;
    desk.run(&format!(
        "relace app -o new -data counts -lite=0 -reorder-blocks=ext-tsp -split-functions \
         -split-strategy=cdsplit {flags}"
    ))?;
    desk.run("./new").map(drop)
}

fn with_program(test: impl FnOnce(&Desk) -> Result<()>) -> Result<()> {
    at_empty_desk(&["gcc", "objcopy", "nm"], |desk| {
        desk.write("app.c", SOURCE)?;
        desk.run("gcc -O2 -g -Wl,-q app.c -o app")?;
        test(desk)
    })
}

#[test]
fn a_saved_map_tells_our_cold_fragments_from_the_compilers() -> Result<()> {
    with_program(|desk| {
        split_three_ways(desk, "--address-map saved")?;
        let new = Elf::read(&desk.path("new"))?;
        let owners = ["hidden/1", "hidden/1", "shown", "shown"];
        let parts = FRAGMENTS.into_iter().zip(owners);
        for (name, owner) in parts.chain([("main.cold", "main.cold/1")]) {
            let query = format!("new --address-map saved {:#x}", new.address(name)?);
            assert_eq!(ask(desk, &query)?[0].function.as_deref(), Some(owner));
        }
        Ok(())
    })
}

#[test]
fn a_debug_file_names_fragments_for_their_temperature() -> Result<()> {
    with_program(|desk| {
        desk.run("objcopy --only-keep-debug app app.debug")?;
        desk.run("objcopy --strip-all app")?;
        split_three_ways(desk, "--debug-file app.debug")?;
        let symbols = desk.run("nm -f sysv new.debug")?;
        for name in FRAGMENTS {
            let section = format!("|.text{}", &name[name.len() - ".cold".len()..]);
            let is_listed =
                |line: &str| line.starts_with(&format!("{name} ")) && line.ends_with(&section);
            assert!(symbols.lines().any(is_listed), "no {name} in\n{symbols}");
        }
        assert!(!symbols.contains(".cold.0"), "{symbols}");
        Ok(())
    })
}
