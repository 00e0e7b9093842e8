//! A batch loses no file, widens no access, and does not pretend to have optimised.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::Result;
use relace_harness::process::{expect_exit, succeed};
use serde_json::json;

use super::{PROFILE, batch, changed, with_tree, without_copies};
use crate::files::{is_root, rights};
use crate::support::{at_desk, listing, messages};

#[test]
fn files_that_are_not_the_batchs_own_stay() -> Result<()> {
    with_tree(|desk| {
        desk.write("profiles/app.fdata", PROFILE)?;
        desk.shell(
            "cd tree; for name in edited sly lost theirs closed; do echo v1 >$name; done
             mkdir ../out; echo mine >../out/theirs; cp -p ../app ../out/.relaceconfig
             ln -s elsewhere ../out/dangling",
        )?;
        let failed = ["rewritten bin/app", "failed dangling", "failed theirs"];
        assert_eq!(without_copies(batch(desk, "", 1)?), failed);
        assert_eq!(desk.read("out/theirs")?, "mine\n");

        // `sly` keeps its size and its time.
        desk.shell(
            "cd out; rm dangling; echo v9 | tee edited lost bin/app >sly; touch -r ../tree/sly sly
             chmod 600 closed; cd ../tree; rm lost theirs; echo v2 | tee edited closed >sly",
        )?;
        let expected = [
            "failed bin/app",
            "failed closed",
            "failed edited",
            "kept lost",
            "failed sly",
        ];
        assert_eq!(without_copies(batch(desk, "--dry-run", 1)?), expected);
        assert_eq!(without_copies(batch(desk, "", 1)?), expected);
        for name in ["bin/app", "bin/twin", "edited", "lost", "sly"] {
            assert_eq!(desk.read(&format!("out/{name}"))?, "v9\n", "{name}");
        }
        assert!(desk.path("out/theirs").exists() && desk.path("out/.relaceconfig").exists());

        desk.shell("cd out; rm bin/app bin/twin closed edited lost sly theirs .relaceconfig")?;
        batch(desk, "", 0)?;
        // The tree is still known after it has been through an archive.
        desk.shell("cp -a out copy; rm -rf out; mv copy out; echo v3 >tree/sly")?;
        batch(desk, "", 0)?;
        assert_eq!(changed(desk)?, ["bin/app: content", "bin/twin: content"]);
        Ok(())
    })
}

#[test]
fn a_state_of_version_1_still_tells_whose_files_are_whose() -> Result<()> {
    at_desk(&[], |desk| {
        desk.shell(
            "mkdir -p tree out/gone; cd out; echo old | tee same edited gone/file >../tree/same
             ln same twin; echo new | tee ../tree/same >../tree/edited",
        )?;
        let hex = |name: &str| hex::encode(name);
        let top = desk.path("out").canonicalize()?;
        let top = hex::encode(top.as_os_str().as_bytes());
        let mut state = format!("{{\"relace_batch\":1,\"output\":\"{top}\"}}\n");
        for name in ["gone", "twin"] {
            state += &format!("{}\n", json!({"path": hex(name), "made": null}));
        }
        for name in ["same", "edited", "gone/file"] {
            let it = desk.path("out").join(name).metadata()?;
            let stamp = json!([
                it.ino(),
                it.len(),
                it.mode(),
                it.mtime(),
                it.mtime_nsec(),
                0,
                0
            ]);
            let made = json!({"recipe": 0, "input": stamp, "content": null, "output": stamp});
            state += &format!("{}\n", json!({"path": hex(name), "made": made}));
        }
        desk.write("out.relace-state", state)?;
        desk.write("out/edited", "precious")?;
        expect_exit(&mut desk.command("relace batch tree -o out -lite=0"), 1)?;
        assert_eq!(listing(&desk.path("out"))?, ["edited", "same"]);
        assert_eq!(
            desk.read("out/edited")? + &desk.read("out/same")?,
            "preciousnew\n"
        );
        Ok(())
    })
}

#[test]
fn every_kind_of_file_keeps_its_rights() -> Result<()> {
    at_desk(&["setfacl", "setfattr"], |desk| {
        let long = "n".repeat(250);
        desk.shell(&format!(
            "mkdir -p tree/closed tree/plain open; setfacl -d -m u:4242:rwx open; cd tree
             cp ../app closed; cp ../app {long}; touch key plain/file; mkfifo pipe; ln -s key link"
        ))?;
        if is_root() {
            desk.shell("chown -hR 4001:4002 tree; setfattr -h -n trusted.a -v b tree/link")?;
        }
        desk.shell(
            "cd tree; chmod 600 key pipe; chmod 4700 closed/app; chmod 2700 closed
             setfacl -m u:4003:rw key pipe closed closed/app; setfacl -d -m g:4004:r closed
             setfattr -n user.origin -v build . key closed closed/app",
        )?;
        for change in [
            "true",
            "setfacl -x u:4003 tree/key tree/closed tree/closed/app",
        ] {
            desk.shell(change)?;
            desk.run(&format!("relace batch tree -o open/{long} -lite=0"))?;
            for name in [
                ".",
                "key",
                "pipe",
                "link",
                "closed",
                "closed/app",
                "plain",
                "plain/file",
                &long,
            ] {
                let copy = rights(desk, &format!("open/{long}/{name}"))?;
                assert_eq!(copy, rights(desk, &format!("tree/{name}"))?, "{name}");
            }
        }
        desk.run("relace batch tree -o training --profiles profiles -instrument")?;
        desk.run(&format!("training/{long}"))?;
        assert!(batch(desk, "", 0)?.contains(&format!("rewritten {long}")));

        desk.shell("mkdir -p shared/closed; touch shared/closed/other; chmod 755 shared/closed")?;
        let line = "relace batch tree -o shared -lite=0";
        crate::support::expect_refusal(&mut desk.command(line), "open to more users")?;
        let before = listing(&desk.folder)?;
        desk.run("relace batch tree -o /dev/null -lite=0")?;
        assert!(listing(&desk.folder)? == before && listing(&desk.path("tmp"))?.is_empty());
        Ok(())
    })
}

#[test]
fn a_refused_file_is_copied_with_the_cause_and_no_use_of_a_profile_is_a_failure() -> Result<()> {
    at_desk(&[], |desk| {
        desk.shell("mkdir tree profiles; cp app tree")?;
        desk.run("relace app -o tree/done")?;
        let line = "relace batch tree -o out --profiles profiles";
        for change in [
            "true",
            "touch profiles/done.fdata",
            "touch profiles/app.fdata",
        ] {
            desk.shell(change)?;
            expect_exit(&mut desk.command(line), 1)?;
        }
        desk.write("profiles/app.fdata", PROFILE)?;
        let said = messages(&mut desk.command(line))?;
        assert!(
            said.contains("done is copied unchanged: already rewritten"),
            "{said}"
        );
        assert_eq!(changed(desk)?, ["app: content"]);
        Ok(())
    })
}

#[test]
fn a_daemon_of_another_user_trains() -> Result<()> {
    at_desk(&["setpriv"], |desk| {
        if !is_root() {
            return Ok(());
        }
        // The test's own folder may lie where other users cannot go.
        let open = tempfile::tempdir()?;
        fs::set_permissions(open.path(), PermissionsExt::from_mode(0o755))?;
        desk.shell(
            "mkdir -p tree/bin tree/sbin; cp app tree/bin; cp app tree/sbin; chmod -R a+rX tree",
        )?;
        std::os::unix::fs::symlink(open.path().join("profiles"), desk.path("profiles"))?;
        let top = open.path().display();
        desk.run(&format!(
            "relace batch tree -o {top}/training --profiles {top}/profiles -instrument"
        ))?;
        let as_daemon = |line: &str| {
            desk.command(&format!(
                "setpriv --reuid=4001 --regid=4001 --clear-groups {line}"
            ))
        };
        succeed(&mut as_daemon(&format!("{top}/training/sbin/app")))?;
        assert!(batch(desk, "", 0)?.contains(&"rewritten sbin/app".to_owned()));
        assert_eq!(desk.run("find profiles/ -type f -perm /022")?, "");
        let found = as_daemon(&format!("find {top}/profiles -writable"))
            .current_dir("/")
            .output()?;
        assert_eq!(String::from_utf8(found.stdout)?, "");
        Ok(())
    })
}
