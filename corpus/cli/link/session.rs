//! Several links in one process.
#![allow(unsafe_code)]

use std::sync::Mutex;

use anyhow::Result;
use relace::linker::{
    InputFile, Keep, LinkError, LinkGraph, LinkId, Linker, Loader, Main, Session,
};

use super::compile;
use crate::support::{Desk, at_empty_desk};

static EVENTS: Mutex<Vec<i32>> = Mutex::new(Vec::new());

extern "C" fn note(event: i32) {
    EVENTS.lock().unwrap().push(event);
}

fn link(desk: &Desk, session: &mut Session, object: &str) -> Result<LinkId, LinkError> {
    let file = InputFile::open(desk.path(object))?;
    let (mut loader, mut graph) = (Loader::new(), LinkGraph::new());
    loader.add(file.input()).keep(Keep::Exported);
    let pending = session.load(&loader, &mut graph)?;
    session.link(&pending, &mut graph, &mut Linker::new())
}

fn call(session: &mut Session, link: LinkId, name: &str) -> i32 {
    // SAFETY: the tests' functions take no arguments, and are not in use when they are unloaded.
    unsafe {
        session.start(link, Main::new([]));
        Main::new([]).call(session.address(link, name).unwrap())
    }
}

#[test]
fn later_links_use_earlier_ones_until_they_are_unloaded() -> Result<()> {
    let common = r#"
        #include <stdlib.h>
        extern "C" { void note(int); int fail(); int use(); int secret(); }
        inline int &count() { static int count; return count; }
        extern int shared;
        extern __thread int local;"#;
    let earlier = r#"
        int shared = 100;
        __thread int before = 1, local = 20;
        __attribute__((visibility("hidden"))) int secret() { return 0; }
        int fail() { throw ++count() + local; }
        __attribute__((constructor)) static void start() { note(1); atexit([] { note(3); }); }
        __attribute__((destructor)) static void stop() { note(4); }"#;
    let later = "static struct Last { ~Last() { note(2); } } last;
        int use() { ++count(); ++local; try { return fail(); } catch (int value) { return value + shared; } }";
    at_empty_desk(&["g++"], |desk| {
        compile(desk, "earlier.cpp", &format!("{common}{earlier}"), "-fPIE")?;
        compile(desk, "later.cpp", &format!("{common}{later}"), "-fPIE")?;
        compile(
            desk,
            "nosy.cpp",
            &format!("{common} int use() {{ return secret(); }}"),
            "",
        )?;
        let mut session = Session::new();
        session.define("note", note as *const () as u64);
        // SAFETY: it is the system's library.
        unsafe { session.open_library("libstdc++.so.6") }?;

        // Each round starts afresh, and gives its static thread-local storage back.
        for _ in 0..300 {
            assert!(link(desk, &mut session, "later.o").is_err());
            let first = link(desk, &mut session, "earlier.o")?;
            let second = link(desk, &mut session, "later.o")?;
            assert!(link(desk, &mut session, "nosy.o").is_err());
            assert_eq!(call(&mut session, second, "use"), 123);
            assert_eq!(call(&mut session, second, "use"), 126);
            assert!(session.unload(first).is_err());
            session.unload(second)?;
            session.unload(first)?;
            assert_eq!(session.address(first, "fail"), None);
            assert_eq!(std::mem::take(&mut *EVENTS.lock().unwrap()), [1, 2, 3, 4]);
        }
        Ok(())
    })
}

#[test]
fn a_pass_replaces_a_function_and_reads_a_link_only_section() -> Result<()> {
    let source = r#"
        int one(void) { return 1; }
        int two(void) { return 2; }
        int answer(void) { return 40 + one(); }
        __asm__(".pushsection .notes, \"\"; .quad two; .popsection");"#;
    at_empty_desk(&[], |desk| {
        compile(desk, "main.c", source, "-ffunction-sections")?;
        let file = InputFile::open(desk.path("main.o"))?;
        let (mut session, mut loader, mut graph) =
            (Session::new(), Loader::new(), LinkGraph::new());
        loader
            .add(file.input())
            .require("answer")
            .keep(Keep::Required)
            .link_only(".notes");
        let pending = session.load(&loader, &mut graph)?;
        let [one, two] = ["one", "two"].map(|name| pending.loaded.symbol(name).unwrap());
        let [(old, _), (new, offset)] = [one, two].map(|symbol| graph.locate(symbol).unwrap());
        graph.define(one, new, offset);

        let link = session.link(&pending, &mut graph, &mut Linker::new())?;
        assert_eq!(call(&mut session, link, "answer"), 42);
        assert_eq!(
            (graph.block_address(old), graph.why_live(old)),
            (None, None)
        );
        let notes = graph.read_section(graph.find_section(".notes").unwrap())?;
        assert_eq!(notes, graph.address_of(two).unwrap().to_le_bytes());
        Ok(())
    })
}
