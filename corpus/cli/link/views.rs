//! Dumps, maps, checks, and names for gdb and perf.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{assert_holds, compile, streams};
use crate::support::{Desk, at_desk, at_empty_desk};

const SOURCE: &str = r#"
    #include <stdio.h>
    #include <unistd.h>
    int dead(void) { return 0; }
    int odd(void) { return 0; }
    static int inner(void) { return printf("%d\n", getpid()) < 0; }
    int outer(void) { return inner() + odd(); }
    int main(void) { return outer(); }
    int (*table[])(void) = {0, outer};
    __asm__(".globl start; .section .text.start, \"ax\"; start: call outer; jmp puts@plt;"
            "mov stderr@GOTPCREL(%rip), %rax; lea table(%rip), %rax; .previous");"#;

fn with_object(tools: &[&str], test: impl FnOnce(&Desk) -> Result<()>) -> Result<()> {
    at_empty_desk(tools, |desk| {
        compile(desk, "main.c", SOURCE, "-ffunction-sections")?;
        desk.run(r#"objcopy --redefine-sym 'odd=odd<&amp;"\N' main.o"#)?;
        test(desk)
    })
}

#[test]
fn the_graph_is_dumped_after_any_stage_in_three_forms() -> Result<()> {
    with_object(&["dot"], |desk| {
        let dump = |flags| desk.run(&format!("relace link main.o --no-run --dump-graph {flags}"));
        let early = dump("- --dump-after prune")?;
        assert_holds(
            &early,
            &[
                "section .text r-x\n",
                "from main.o:.text.outer",
                "Delta32 -> inner-0x4",
                "-> getpid@plt-0x4",
            ],
        );
        assert!(!early.contains("dead"));
        assert_holds(
            &dump("-")?,
            &["section .text r-x at 0x", "Delta32 -> getpid-0x4"],
        );

        dump("graph.json --dump-after finish")?;
        let json: Value = serde_json::from_str(&desk.read("graph.json")?)?;
        let sections = json["sections"].as_array().unwrap().iter();
        let blocks = Vec::from_iter(sections.flat_map(|it| it["blocks"].as_array().unwrap()));
        let block = |name| {
            blocks
                .iter()
                .find(|it| it["labels"][0]["name"] == name)
                .context(name)
        };
        let (call, callee) = (&block("main")?["edges"][0], block("outer")?);
        assert_eq!(
            (&call["target_block"], &call["target_address"]),
            (&callee["id"], &callee["address"])
        );

        dump("graph --dump-format dot")?;
        assert_holds(
            &desk.run("dot -Tsvg graph")?,
            &[">outer<", r">odd&lt;&amp;amp;&quot;\N<"],
        );
        Ok(())
    })
}

#[test]
fn a_map_the_reasons_for_life_and_counts() -> Result<()> {
    with_object(&[], |desk| {
        let line = "relace link main.o --no-run --map map --why-live inner --why-live dead --stats";
        let (reasons, counts) = streams(desk, line, 0)?;
        assert_holds(
            &desk.read("map")?,
            &[" .text r-x\n", "   main.o:.text.inner\n", "     inner\n"],
        );
        let lines = Vec::from_iter(reasons.lines());
        assert_holds(lines[1], &["as outer+", "refers to inner"]);
        assert_holds(lines[2], &["as main+", "refers to outer"]);
        assert_eq!(
            lines[3..],
            [
                "  and that block is a root",
                "`dead` is dead: no root reaches it"
            ]
        );
        let stages = Vec::from_iter(counts.lines().filter_map(|line| line.split(' ').next()));
        assert_eq!(
            stages,
            [
                "load", "prune", "place", "relax", "resolve", "fix-up", "finish"
            ]
        );
        Ok(())
    })
}

#[test]
fn equations_hold_or_are_listed() -> Result<()> {
    let indirect = "\u{feff}# As an editor on Windows saves it.\r\n\r\n\
        i32(start + 1) = outer - (start + 5)  # the call\r\n\
        i32(start + 6) == puts@plt - (start + 10)\r\n\
        u64(start + 17 + i32(start + 13)) = stderr\r\n\
        u64(table + 8 * 1) = \"outer\"\r\n\
        end(.text) - start(.text) < 1 << 12\r\n";
    let direct = "i32(start + 6) = puts - (start + 10)\nu8(start + 11) = 0x8d\ni32(start + 13) = stderr - start - 17";
    with_object(&[], |desk| {
        let check = |script: &str, flags, code| {
            desk.write("check", script)?;
            let line = format!("relace link main.o --no-run -e start --check check {flags}");
            streams(desk, &line, code).map(|(_, errors)| errors)
        };
        check(indirect, "--no-relax", 0)?;
        check(direct, "", 0)?;
        assert_holds(
            &check(direct, "--no-relax", 1)?,
            &[
                "line 1: ",
                "line 2: u8(start + 11) = 0x8d: the left side is 0x8b",
            ],
        );
        let wrong = format!(
            "dead = 0\nabsent = 0\nu8(0) = 0\n1 +\n1 = 1 1\n{}",
            "(".repeat(9999)
        );
        let causes = [
            "it may be dead",
            "no symbol `absent`",
            "in no section",
            "line 4",
            "line 5",
            "nested",
        ];
        assert_holds(&check(&wrong, "", 1)?, &causes);
        assert_holds(&check("# nothing", "", 1)?, &["no equation"]);
        Ok(())
    })
}

#[test]
fn gdb_stops_at_a_name_and_sees_the_stack() -> Result<()> {
    with_object(&["gdb"], |desk| {
        let relace = desk.relace.path.display();
        let commands = "-ex 'set breakpoint pending on' -ex 'break inner' -ex run -ex backtrace";
        let output = desk.run(&format!(
            "gdb -nx -batch -readnever {commands} --args {relace} link main.o --gdb"
        ))?;
        assert_holds(&output, &["#0", " inner ()", " outer ()", " main ()"]);
        Ok(())
    })
}

#[test]
fn perf_gets_a_map_of_the_names() -> Result<()> {
    with_object(&[], |desk| {
        let process = desk.run("relace link main.o --perf-map --map map")?;
        let path = format!("/tmp/perf-{}.map", process.trim());
        let names = fs::read_to_string(&path)?;
        fs::remove_file(path)?;
        let map = desk.read("map")?;
        let row = map
            .lines()
            .find(|line| line.ends_with(" inner"))
            .context("no inner")?;
        assert_holds(&names, &[&Vec::from_iter(row.split_whitespace()).join(" ")]);
        Ok(())
    })
}

#[test]
fn a_rewrite_shows_its_graph_too() -> Result<()> {
    at_desk(&[], |desk| {
        desk.write("check", "start(.text) <= spin\nspin < end(.text)")?;
        let line = "relace app -o new -lite=0 --link-map map --link-stats --check check --dump-graph graph --dump-after relax";
        let (_, counts) = streams(desk, line, 0)?;
        assert_holds(&counts, &["code   relax", "tables place", "image  fix-up"]);
        assert_holds(
            &desk.read("graph")?,
            &["section .bolt.address_map link-only", "0x0: spin"],
        );
        let (map, symbols) = (desk.read("map")?, desk.run("nm new")?);
        let address = |listing: &str| {
            let row = listing.lines().find(|line| line.ends_with(" spin"))?;
            u64::from_str_radix(row.split_whitespace().next()?, 16).ok()
        };
        assert_eq!(
            address(&map).context("no spin")?,
            address(&symbols).context("no spin")?
        );

        desk.write("check", "spin = 0")?;
        streams(desk, "relace app -o failed -lite=0 --check check", 1)?;
        assert!(!desk.path("failed").exists());
        Ok(())
    })
}
