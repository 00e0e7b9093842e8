//! A user's own decisions inside a real rewrite.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use relace::linker::{LinkError, LinkGraph, Names, Protection, Section, Stage};
use relace::{BasicBlock, Experiment, HotFunction, Link, Options};

use super::{assert_holds, streams};
use crate::support::{Desk, at_desk};

fn rewrite(desk: &Desk, experiment: Arc<dyn Experiment>) -> Result<()> {
    let mut options = Options::default();
    options.profile = Some(desk.path("counts"));
    (options.lite, options.verify, options.experiment) = (Some(false), true, Some(experiment));
    relace::rewrite(&desk.path("app"), &desk.path("draft"), &options, &|_| {})?;
    // A file that this process wrote may still be open in a child of another thread.
    desk.run("install draft new").map(drop)
}

#[derive(Default)]
struct Contrary {
    backwards: bool,
    stages: Mutex<Vec<(Link, Stage)>>,
    loops: Mutex<u64>,
}

impl Experiment for Contrary {
    fn order_blocks(&self, function: &str, blocks: &mut [BasicBlock]) {
        if function == "spin" {
            let counts = blocks
                .iter()
                .flat_map(|it| &it.successors)
                .map(|&(_, count)| count);
            *self.loops.lock().unwrap() = counts.max().unwrap();
        }
        if self.backwards {
            blocks.reverse();
        }
    }

    fn order_functions(&self, functions: &mut [HotFunction<'_>]) {
        functions.sort_by(|first, second| second.name.cmp(&first.name));
    }

    fn after(
        &self,
        link: Link,
        stage: Stage,
        _: &mut LinkGraph<'_>,
        _: &dyn Fn(&LinkGraph<'_>) -> Names,
    ) -> Result<(), LinkError> {
        self.stages.lock().unwrap().push((link, stage));
        Ok(())
    }
}

#[test]
fn orders_of_ones_own_reach_the_output() -> Result<()> {
    at_desk(&["nm", "objcopy"], |desk| {
        desk.train("app")?;
        let mut code = Vec::new();
        for backwards in [false, true] {
            let experiment = Arc::new(Contrary {
                backwards,
                ..Contrary::default()
            });
            rewrite(desk, experiment.clone())?;
            assert_eq!(
                streams(desk, "./new 1000", 0)?,
                streams(desk, "./app 1000", 0)?
            );
            let symbols = desk.run("nm -n new")?;
            let position = |name| symbols.find(&format!(" {name}\n")).unwrap();
            assert!(position("spin") < position("main") && position("main") < position("_start"));
            assert!(*experiment.loops.lock().unwrap() >= 500);

            let links = [Link::Code, Link::Tables, Link::Image].into_iter();
            let stages = links.flat_map(|link| Stage::ALL.map(|stage| (link, stage)));
            let stages =
                stages.filter(|&(link, stage)| link == Link::Image || stage <= Stage::Resolve);
            assert_eq!(*experiment.stages.lock().unwrap(), Vec::from_iter(stages));
            desk.run("objcopy -O binary -j .text new code")?;
            code.push(std::fs::read(desk.path("code"))?);
        }
        assert_ne!(code[0], code[1]);
        Ok(())
    })
}

#[test]
fn a_section_that_the_output_could_not_hold_is_refused() -> Result<()> {
    struct Greedy;
    impl Experiment for Greedy {
        fn after(
            &self,
            _: Link,
            _: Stage,
            graph: &mut LinkGraph<'_>,
            _: &dyn Fn(&LinkGraph<'_>) -> Names,
        ) -> Result<(), LinkError> {
            graph.add_section(Section::new(".mine", Protection::Read));
            Ok(())
        }
    }
    at_desk(&[], |desk| {
        desk.train("app")?;
        let error = rewrite(desk, Arc::new(Greedy)).unwrap_err();
        assert_holds(&format!("{error:#}"), &[".mine must be link-only"]);
        assert!(!desk.path("draft").exists());
        Ok(())
    })
}
