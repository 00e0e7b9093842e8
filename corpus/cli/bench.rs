//! `relace bench` on a real program. No test here depends on how long a run takes.

use std::fs;

use anyhow::Result;
use relace_harness::process::write_executable;
use serde_json::Value;

use crate::support::{at_desk, expect_refusal, listing, messages};

#[test]
fn figures_are_printed_saved_drawn_and_compared() -> Result<()> {
    at_desk(&["llvm-bolt"], |desk| {
        fs::rename(desk.path("app"), desk.path("a<&>"))?;
        let line = "relace bench 'a<&>' -lite=0 --rounds 3 -thread-count=2";
        // On so small a program both tools need about as much memory, so the peer gets a known load.
        let heavy =
            "#!/bin/sh\ndd if=/dev/zero of=/dev/null bs=200M count=1; exec llvm-bolt \"$@\"";
        write_executable(&desk.path("llvm-bolt"), heavy.as_bytes())?;
        let peer = "--verify --peer ./llvm-bolt --peer-rounds 1";
        let said = desk.run(&format!("{line} {peer} --json saved --plot plot.svg"))?;
        for word in [
            "floor",
            "llvm-bolt takes",
            "instructions and",
            "emit",
            "threads",
        ] {
            assert!(said.contains(word), "{word}: {said}");
        }
        let saved: Value = serde_json::from_str(&desk.read("saved")?)?;
        let number = |pointer: &str| saved.pointer(pointer).and_then(Value::as_f64).unwrap();
        let wall =
            ["least", "median", "most"].map(|it| number(&format!("/relace/wall_seconds/{it}")));
        assert!(wall.is_sorted() && wall[0] > 0.0);
        let counts = [
            "/relace/runs",
            "/peer/runs",
            "/scaling/0/threads",
            "/scaling/1/threads",
        ];
        assert_eq!(counts.map(number), [3.0, 1.0, 1.0, 2.0]);
        let peak = |tool| number(&format!("/{tool}/peak_megabytes/median"));
        assert!((200.0..300.0).contains(&peak("peer")) && (1.0..200.0).contains(&peak("relace")));
        assert!(number("/floor/instructions") > 5.0 * number("/floor/functions"));

        desk.run("relace 'a<&>' -o out -lite=0 --verify --report report.json")?;
        let report: Value = serde_json::from_str(&desk.read("report.json")?)?;
        let names = |json: &Value| -> Vec<Value> {
            let phases = json["phases"].as_array().unwrap().iter();
            phases.map(|phase| phase["name"].clone()).collect()
        };
        assert_eq!(names(&saved), names(&report));
        assert_eq!(saved["floor"]["functions"], report["total"]["functions"]);
        assert_eq!(
            saved["relace"]["output_bytes"],
            desk.path("out").metadata()?.len()
        );
        assert!(desk.read("plot.svg")?.contains(">a&lt;&amp;&gt;: "));

        let mut slow = saved.clone();
        slow["relace"]["wall_seconds"] =
            serde_json::json!({"least": 1e9, "median": 1e9, "most": 1e9});
        desk.write("slow", slow.to_string())?;
        let said = messages(&mut desk.command(&format!("{line} --compare slow")))?;
        assert!(
            said.contains("-100.0%\n") && said.contains("other flags"),
            "{said}"
        );
        assert!(listing(&desk.path("tmp"))?.is_empty());
        Ok(())
    })
}

#[test]
fn a_run_that_fails_is_no_figure() -> Result<()> {
    at_desk(&[], |desk| {
        write_executable(&desk.path("angry"), b"#!/bin/sh\necho no way >&2; exit 3")?;
        desk.write("other", "{\"version\": 1}")?;
        for (flags, cause) in [
            ("lopsided.c", "ELF"),
            ("app --peer ./angry", "no way"),
            ("app --peer true", "wrote no output"),
            ("app --peer ./absent", "cannot start"),
            ("app --compare other", "not a saved run"),
            ("app --plot other --compare other", "would overwrite"),
            ("app --plot app", "would overwrite"),
        ] {
            expect_refusal(&mut desk.command(&format!("relace bench {flags}")), cause)?;
        }
        assert!(listing(&desk.path("tmp"))?.is_empty());
        Ok(())
    })
}
