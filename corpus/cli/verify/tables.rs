//! Certificates, and false claims about the copies of jump tables.

use anyhow::{Context, Result, ensure};
use relace_harness::process::expect_exit;
use relace_harness::relace::FULL_JOB;
use serde_json::{Value, json};

use super::fixture::{Fixture, UNRELOCATED, with_rewrite};

const VERIFY: &str = "relace verify input output --certificate edited";

/// Checks the output with an edited certificate, which must fail, and returns all that is printed.
fn complaint(it: &Fixture, edit: impl FnOnce(&mut Value) -> Option<()>) -> Result<String> {
    let mut certificate: Value = serde_json::from_str(&it.desk.read("certificate")?)?;
    edit(&mut certificate).context("the certificate lacks something")?;
    it.desk.write("edited", certificate.to_string())?;
    let ended = expect_exit(&mut it.desk.command(VERIFY), 1)?;
    Ok(String::from_utf8([ended.stdout, ended.stderr].concat())?)
}

#[test]
fn a_copy_that_is_shorter_than_the_index_can_reach() -> Result<()> {
    with_rewrite(UNRELOCATED, FULL_JOB, |it| {
        let original = it.before("at_table")?;
        let set = |field: &'static str, value: Value| {
            complaint(it, |certificate| {
                let mut tables = certificate["claims"]["tables"].as_array_mut()?.iter_mut();
                tables.find(|it| it["input"] == original)?[field] = value;
                Some(())
            })
        };
        ensure!(set("entries", json!(1))?.contains("may read past the 1 entries"));
        ensure!(set("form", json!("guarded"))?.contains("chooser"));
        ensure!(set("entries", json!(u32::MAX))?.contains("is not there"));
        ensure!(set("width", json!(0))?.contains("out of range"));
        Ok(())
    })
}

#[test]
fn a_certificate_is_read_as_users_save_it_or_refused_with_the_cause() -> Result<()> {
    with_rewrite(UNRELOCATED, FULL_JOB, |it| {
        let text = it.desk.read("certificate")?;
        let pretty = serde_json::to_string_pretty(&serde_json::from_str::<Value>(&text)?)?;
        it.desk.write(
            "edited",
            format!("\u{feff}{}\r\n\r\n", pretty.replace('\n', "\r\n")),
        )?;
        ensure!(
            it.desk
                .run(VERIFY)?
                .contains("proved    100.0% of the moved code")
        );
        for (field, value, cause) in [
            ("relace_certificate", json!(2), "it has version 2"),
            ("input", json!("0"), "another input"),
            ("output_build_id", json!("0"), "another output"),
            ("claims", json!(7), "it is damaged"),
            ("claims", json!({}), "fails verification"),
        ] {
            let printed = complaint(it, |certificate| {
                certificate.get_mut(field).map(|it| *it = value)
            })?;
            ensure!(printed.contains(cause), "{field}: {printed}");
        }
        Ok(())
    })
}

#[test]
fn no_false_claim_makes_the_checker_panic() -> Result<()> {
    with_rewrite(UNRELOCATED, FULL_JOB, |it| {
        let text = it.desk.read("certificate")?;
        let numbers = Vec::from_iter(
            regex::Regex::new(r":(\d+)")?
                .captures_iter(&text)
                .filter_map(|it| it.get(1)),
        );
        let [input, output, edited] = ["input", "output", "edited"].map(|name| it.path(name));
        let (mut random, mut rejected) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..150 {
            let [number, other] = [(); 2].map(|()| numbers[random.usize(..numbers.len())]);
            let values = [
                other.as_str().parse()?,
                number.as_str().parse::<u64>()? + 1,
                0,
                (1 << 47) - 1,
                u64::MAX,
            ];
            let mut text = text.clone();
            text.replace_range(
                number.range(),
                &values[random.usize(..values.len())].to_string(),
            );
            it.desk.write("edited", text)?;
            let outcome = relace::verify_certificate(&input, &output, &edited);
            rejected += u32::from(!outcome.is_ok_and(|it| it.mismatches.is_empty()));
        }
        ensure!(rejected > 75, "only {rejected} were rejected");
        Ok(())
    })
}
