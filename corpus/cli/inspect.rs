//! `relace inspect`.

use anyhow::Result;
use relace_harness::elf::Elf;

use crate::support::{at_desk, expect_refusal};

/// The lines that hold anything, with single spaces.
fn squeezed(text: &str) -> Vec<String> {
    let lines = text
        .lines()
        .map(|it| Vec::from_iter(it.split_whitespace()).join(" "));
    lines.filter(|line| !line.is_empty()).collect()
}

#[test]
fn functions_are_listed_and_blocks_have_their_counts() -> Result<()> {
    at_desk(&[], |desk| {
        desk.train("app")?;
        let file = Elf::read(&desk.path("app"))?;
        let (walk, helper) = (file.address("walk")?, file.address("helper")?);
        let plain = squeezed(&desk.run("relace inspect app")?);
        assert!(plain.contains(&format!("{walk:#x} 19 walk")), "{plain:?}");
        let by_heat = squeezed(&desk.run("relace inspect app -data counts")?);
        assert!(
            by_heat[1].ends_with("% 1 spin") && by_heat[2].ends_with("% 7 walk"),
            "{by_heat:?}"
        );
        assert_eq!(by_heat.len(), plain.len());

        let [test, call, next, end] = [3, 8, 0xd, 0x11].map(|offset| walk + offset);
        let expected = format!(
            "7 walk at {walk:#x}, 19 B
             7 {walk:#x} (+0x0): 2 instructions, 3 B
               7 fall through {test:#x}
             70 {test:#x} (+0x3): 2 instructions, 5 B
               35 branch {next:#x}
               35 fall through {call:#x}
             35 {call:#x} (+0x8): 1 instruction, 5 B
               35 call {helper:#x} helper
               35 fall through {next:#x}
             70 {next:#x} (+0xd): 2 instructions, 4 B
               63 branch {test:#x}
               7 fall through {end:#x}
             7 {end:#x} (+0x11): 2 instructions, 2 B
               7 return"
        );
        for name in ["walk".to_owned(), format!("{call:#x}")] {
            let text = desk.run(&format!("relace inspect app {name} -data counts"))?;
            assert_eq!(squeezed(&text), squeezed(&expected));
        }
        expect_refusal(
            &mut desk.command("relace inspect app never"),
            "is never_called",
        )?;
        expect_refusal(
            &mut desk.command("relace inspect app 0x1"),
            "no function holds",
        )?;
        expect_refusal(
            &mut desk.command("relace inspect app --format dot"),
            "name it",
        )?;
        expect_refusal(&mut desk.command("relace inspect lopsided.c"), "ELF")
    })
}

#[test]
fn graphviz_draws_the_blocks_whatever_the_names() -> Result<()> {
    at_desk(&["dot", "objcopy"], |desk| {
        let renames = r#"--redefine-sym walk=_ZN2ns4walkEi --redefine-sym 'helper=a"b\N&lt;{|}'"#;
        desk.run(&format!("objcopy {renames} app"))?;
        desk.train("app")?;
        desk.write(
            "walk.dot",
            desk.run("relace inspect app ns::walk -data counts --format dot")?,
        )?;
        let picture = desk.run("dot -Tsvg walk.dot")?;
        assert_eq!(picture.matches("class=\"node\"").count(), 5);
        assert_eq!(picture.matches("class=\"edge\"").count(), 6);
        for text in [">ns::walk(int)<", "63×<", r"a&quot;b\N&amp;lt;{|}<"] {
            assert!(picture.contains(text), "{text}: {picture}");
        }
        Ok(())
    })
}

#[test]
fn a_pinned_function_is_shown_with_its_reason() -> Result<()> {
    at_desk(&[], |desk| {
        desk.build("-fpatchable-function-entry=2 -o app")?;
        let listing = desk.run("relace inspect app")?;
        assert!(listing.contains("spin  [pinned: something depends on the address"));
        assert!(
            desk.run("relace inspect app spin")?
                .contains("\npinned: something")
        );
        Ok(())
    })
}

#[test]
fn calls_do_not_add_to_a_tail_call_of_the_same_function() -> Result<()> {
    at_desk(&[], |desk| {
        let source = "void walk(int); void thrice(void) { walk(1); walk(2); walk(3); }
                      __attribute__((constructor)) void early(void) { for (int i = 0; i < 5; i++) thrice(); }";
        desk.write("thrice.c", source)?;
        desk.build("-fno-inline thrice.c -o app")?;
        desk.train("app")?;
        let lines = squeezed(&desk.run("relace inspect app thrice -data counts")?);
        assert!(
            lines.len() == 5 && lines[4].starts_with("5 jump"),
            "{lines:?}"
        );
        assert!(lines.iter().all(|it| it.starts_with("5 ")), "{lines:?}");
        Ok(())
    })
}
