//! Files that check or index their own bytes: each is rewritten rightly, or refused with the cause.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use relace_harness::relace::Report;

use crate::support::{Desk, at_desk, at_empty_desk, expect_refusal, messages};

const BORING_CRYPTO: &str =
    "/usr/share/go-1.19/src/crypto/internal/boring/syso/goboringcrypto_linux_amd64.syso";

fn refuses(desk: &Desk, input: &str, cause: &str) -> Result<()> {
    expect_refusal(
        &mut desk.command(&format!("relace {input} -o refused")),
        cause,
    )?;
    assert!(!desk.path("refused").exists());
    Ok(())
}

fn append(desk: &Desk, name: &str, payload: &[u8]) -> Result<()> {
    fs::copy(desk.path("app"), desk.path(name))?;
    let mut file = fs::OpenOptions::new().append(true).open(desk.path(name))?;
    Ok(file.write_all(payload)?)
}

#[test]
fn boring_crypto_passes_its_self_test_with_and_without_symbols() -> Result<()> {
    // The object comes from Debian's golang-1.19-src. As a "tool" it is named when it is missing.
    let missing = Some(BORING_CRYPTO).filter(|it| !Path::new(it).exists());
    at_empty_desk(missing.as_slice(), |desk| {
        desk.write(
            "main.c",
            "#include <stdio.h>
             int _goboringcrypto_FIPS_mode(void);
             int main(void) { return printf(\"%d\", _goboringcrypto_FIPS_mode()) < 0; }",
        )?;
        desk.shell(&format!(
            "cp {BORING_CRYPTO} module.o; gcc -O2 main.c module.o -o named; strip named -o stripped"
        ))?;
        for input in ["stripped", "named"] {
            desk.run(&format!(
                "relace {input} -o out -lite=0 -reorder-blocks=reverse --report report.json"
            ))?;
            assert_eq!(desk.run("./out")?, "1");
        }
        let report = Report::read(&desk.path("report.json"))?;
        assert!(report.pinned["self_check"].functions > 100);
        assert!(desk.reported("main")?.output_address.is_some());
        Ok(())
    })
}

#[test]
fn a_library_with_a_checksum_beside_it_is_refused_and_a_batch_copies_it() -> Result<()> {
    at_desk(&[], |desk| {
        desk.shell("mkdir tree profiles")?;
        desk.build("-shared -fPIC -Wl,-soname,libx.so.1 -o tree/libx.so")?;
        for checksum in [
            "libx.chk",
            ".libx.so.hmac",
            ".libx.so.1.hmac",
            "libx.so.hmac",
        ] {
            desk.write(&format!("tree/{checksum}"), "sum")?;
            refuses(desk, "tree/libx.so", checksum)?;
            fs::remove_file(desk.path("tree").join(checksum))?;
        }
        desk.run("relace tree/libx.so -o accepted")?;
        desk.write("tree/libx.chk", "sum")?;
        fs::copy(desk.path("app"), desk.path("tree/app"))?;
        let said = messages(&mut desk.command("relace batch tree -o fast -lite=0"))?;
        assert!(said.contains("libx.chk"), "{said}");
        desk.shell("cmp tree/libx.so fast/libx.so; ! cmp -s tree/app fast/app")
    })
}

#[test]
fn runtimes_and_signed_files_are_known_by_name() -> Result<()> {
    at_desk(&["objcopy"], |desk| {
        desk.write(
            "provider.c",
            "const char *OSSL_provider_init(void) { return KEY; }",
        )?;
        desk.write(
            "managed.c",
            "__attribute__((section(\"__managedcode\"))) int main(void) {}",
        )?;
        desk.shell(
            "gcc -shared -fPIC -DKEY='\"module-mac\"' provider.c -o fips.so
             gcc -shared -fPIC -DKEY='\"other\"' provider.c -o legacy.so
             gcc managed.c -o managed
             gcc -pg lopsided.c -o profiled
             gcc -pg -static -s lopsided.c -o profiled-static
             objcopy --add-section .sha256_sig=provider.c app signed
             head -c 64 /dev/zero >zeros; objcopy --add-section .sha256_sig=zeros app unsigned",
        )?;
        append(desk, "signed-at-end", b"0123~Module signature appended~\n")?;
        for (input, cause) in [
            ("fips.so", "FIPS"),
            ("managed", "Native AOT"),
            ("profiled", "-pg"),
            ("profiled-static", "-pg"),
            ("signed", "signed"),
            ("signed-at-end", "signed"),
        ] {
            refuses(desk, input, cause)?;
        }
        desk.run("relace legacy.so -o out")?;
        desk.run("relace unsigned -o out").map(drop)
    })
}

#[test]
fn a_payload_is_refused_only_if_it_is_found_by_its_offset() -> Result<()> {
    at_desk(&[], |desk| {
        let start = fs::metadata(desk.path("app"))?.len();
        let (body, page) = ([b'x'; 3000], start.next_multiple_of(4096));
        let padding = vec![0; (page - start) as usize];
        let zip_end = |directory: u64| {
            let fields = [100, directory as u32].map(u32::to_le_bytes).concat();
            [&b"PK\x05\x06"[..], &[0; 8], &fields, &[0; 2]].concat()
        };
        let by_offset = [
            [&padding[..], &body, &page.to_le_bytes(), b"LCBS\0\0\0\0"].concat(),
            [&body[..], &(start as u32).to_be_bytes()].concat(),
            [&body[..], format!("\noffset={start}\n").as_bytes()].concat(),
            [&body[..], &(start + 2000).to_le_bytes()].concat(),
            [&body[..], &zip_end(start + 2900)].concat(),
        ];
        for payload in by_offset {
            append(desk, "packed", &payload)?;
            refuses(desk, "packed", "offset")?;
        }
        for trailer in [3000u64.to_le_bytes().to_vec(), zip_end(2900)] {
            let payload = [&body[..], &trailer].concat();
            append(desk, "packed", &payload)?;
            desk.run("relace packed -o out")?;
            assert!(fs::read(desk.path("out"))?.ends_with(&payload));
        }
        Ok(())
    })
}

/// A program that prints a hash of its image from `start` to `etext`.
fn build_hasher(desk: &Desk, start: &str) -> Result<()> {
    desk.write(
        "hash.c",
        format!(
            "#include <stdio.h>
             extern unsigned char {start}[], etext[];
             __attribute__((noipa)) unsigned mix(unsigned sum, unsigned byte) {{ return sum * 131 + byte; }}
             __attribute__((noipa)) unsigned hash(unsigned char *at, unsigned char *end) {{
               unsigned sum = 0;
               while (at != end) sum = mix(sum, *at++);
               return sum;
             }}
             int main(void) {{ printf(\"%x\", hash({start}, etext)); }}"
        ),
    )?;
    desk.run("gcc -O2 -Wl,-q hash.c -o hash").map(drop)
}

#[test]
fn a_hash_of_all_code_stays_the_same_and_one_of_the_headers_is_refused() -> Result<()> {
    at_empty_desk(&[], |desk| {
        build_hasher(desk, "_init")?;
        let expected = desk.run("./hash")?;
        desk.run("relace hash -o out -lite=0 -reorder-blocks=reverse -use-old-text")?;
        assert_eq!(desk.run("./out")?, expected);
        desk.run("relace optimize ./hash -o out -- {}")?;
        assert_eq!(desk.run("./out")?, expected);
        build_hasher(desk, "__executable_start")?;
        refuses(desk, "hash", "ELF header")
    })
}

#[test]
fn all_code_stays_below_etext_if_any_address_is_compared_with_it() -> Result<()> {
    at_empty_desk(&[], |desk| {
        desk.write(
            "frames.c",
            "#include <execinfo.h>
             #include <stdio.h>
             extern char etext[];
             int main(void) { void *frame; backtrace(&frame, 1); printf(\"%d\", (char *)frame < etext); }",
        )?;
        for flags in ["", "-fno-pic -no-pie -s"] {
            desk.run(&format!("gcc -O2 {flags} frames.c -o frames"))?;
            desk.run("relace frames -o out -lite=0")?;
            assert_eq!(desk.run("./out")?, "1", "{flags}");
        }
        Ok(())
    })
}

#[test]
fn a_return_address_stays_below_the_end_of_the_image() -> Result<()> {
    at_empty_desk(&[], |desk| {
        desk.write(
            "image.c",
            "#include <stdio.h>
             extern char end[];
             int is_ours(void) { return (char *)__builtin_return_address(0) < end; }
             int (*volatile ask)(void) = is_ours;
             int main(void) { printf(\"%d\", ask()); }",
        )?;
        for flags in ["", "-fno-pic -no-pie -s"] {
            desk.run(&format!("gcc -O2 {flags} image.c -o image"))?;
            desk.run("relace image -o out -lite=0")?;
            assert_eq!(desk.run("./out")?, "1", "{flags}");
        }
        Ok(())
    })
}

#[test]
fn a_patch_through_an_address_of_unknown_origin_takes_effect() -> Result<()> {
    at_empty_desk(&[], |desk| {
        desk.write(
            "hook.c",
            "#include <dlfcn.h>
             #include <stdio.h>
             #include <string.h>
             #include <sys/mman.h>
             __attribute__((noipa)) int answer(int x) { return x * 1000 + 1; }
             int main(void) {
               char *entry = dlsym(0, \"answer\");
               mprotect((void *)((long)entry & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
               memcpy(entry, \"\\x89\\xf8\\xc3\", 3);
               printf(\"%d\", answer(7));
             }",
        )?;
        desk.run("gcc -O2 -rdynamic hook.c -o hook")?;
        desk.run("relace hook -o out -lite=0")?;
        assert_eq!(desk.run("./out")?, "7");
        Ok(())
    })
}

#[test]
fn nothing_is_inlined_where_a_handler_returns_from_the_faulting_function() -> Result<()> {
    at_empty_desk(&[], |desk| {
        desk.write(
            "pops.c",
            "#define _GNU_SOURCE
             #include <signal.h>
             #include <stdio.h>
             __attribute__((noipa)) long load(long *place) { return *place; }
             __attribute__((noipa)) long caller(long *place) { return load(place) + 100; }
             void handler(int number, siginfo_t *information, void *context) {
               greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
               registers[REG_RIP] = *(greg_t *)registers[REG_RSP];
               registers[REG_RSP] += 8;
               registers[REG_RAX] = 7;
             }
             const struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
             int main(void) { sigaction(SIGSEGV, &action, 0); printf(\"%ld\", caller(0)); }",
        )?;
        desk.run("gcc -O2 pops.c -o pops")?;
        let said = messages(&mut desk.command("relace pops -o out -lite=0 --pass=inline"))?;
        assert!(said.contains("signal handler"), "{said}");
        assert_eq!(desk.run("./out")?, "107");
        Ok(())
    })
}
