//! What would escape its scope or its core does not compile.
//!
//! Each case is a program with a hole, and two ways to fill it: one compiles, so the other fails
//! for the reason that is meant. Only error codes and key phrases are compared.

// The plain compiler cannot use a library that was built for a sanitizer.
#![cfg(not(ringfence_sanitize))]

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

/// How the compiler says that a lifetime is too short.
const ESCAPES: &[&str] = &["lifetime may not live long enough", "E0521", "not general enough"];
/// How it says that a local is gone before its borrower.
const DANGLES: &[&str] = &["E0373", "E0597", "E0505", "E0515", "E0716"];
const NOT_SEND: &[&str] = &["between threads safely"];

/// The library that cargo built beside this test.
fn library(directory: &Path) -> PathBuf {
    let files = fs::read_dir(directory).unwrap().map(|file| file.unwrap().path());
    let libraries = files.filter(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libringfence-") && name.ends_with(".rlib")
    });
    libraries.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap()
}

fn compile(body: &str) -> Result<(), String> {
    let directory = env::current_exe().unwrap().parent().unwrap().to_owned();
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata=-", "-Awarnings"])
        .arg(format!("--extern=ringfence={}", library(&directory).display()))
        .arg(format!("-Ldependency={}", directory.display()))
        .arg(format!("--out-dir={}", env!("CARGO_TARGET_TMPDIR")))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let prelude = "use ringfence::{*, buf::*, time::*}; use std::time::Duration; type R<T> = std::io::Result<T>;";
    write!(rustc.stdin.take().unwrap(), "{prelude} pub async fn case() {{ {body} }}").unwrap();
    let output = rustc.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[track_caller]
fn check(program: &str, [good, bad]: [&str; 2], reasons: &[&str]) {
    compile(&program.replace("HOLE", good))
        .unwrap_or_else(|said| panic!("the twin fails:\n{said}"));
    let said = compile(&program.replace("HOLE", bad)).expect_err("it compiles");
    assert!(reasons.iter().any(|reason| said.contains(reason)), "for another reason:\n{said}");
}

/// A program whose scope has this body.
fn in_scope(body: &str) -> String {
    format!(
        r#"let outside = String::new(); scope("s").fail_fast(async |s| -> R<_> {{ {body} }}).await;"#
    )
}

/// What `make` gives can be neither returned nor stored outside. What `copy` makes of it can.
#[track_caller]
fn stays_inside(make: &str, copy: &str) {
    check(&in_scope(&format!("let it = {make}; Ok(HOLE)")), [copy, "it"], ESCAPES);
    let storing = in_scope(&format!("let it = {make}; Ok(kept.push(HOLE))"));
    check(&format!("let mut kept = Vec::new(); {storing}"), [copy, "it"], ESCAPES);
}

#[test]
fn a_buffer_cannot_leave_its_scope() {
    stays_inside("s.pool().alloc().await?", "it.to_vec()");
}

#[test]
fn a_slice_of_a_buffer_cannot_leave_its_scope() {
    stays_inside("s.pool().alloc().await?.slice(..)", "it.len()");
}

#[test]
fn a_pool_cannot_leave_its_scope() {
    stays_inside("s.pool()", "it.held()");
}

#[test]
fn a_task_cannot_leave_its_scope() {
    stays_inside(r#"s.spawn("t", async { Ok(7) })"#, "it.await?");
}

#[test]
fn an_owned_value_cannot_leave_its_scope() {
    stays_inside("s.own(String::new())", "it.clone()");
}

#[test]
fn the_scope_itself_cannot_leave() {
    stays_inside("s", r#"format!("{it:?}")"#);
}

#[test]
fn a_buffer_of_an_inner_scope_cannot_pass_to_the_outer() {
    let body = r#"scope("in").fail_fast(async |inner| HOLE.pool().alloc().await).await; Ok(())"#;
    check(&in_scope(body), ["s", "inner"], ESCAPES);
}

#[test]
fn an_owned_value_cannot_hold_what_goes_before_it() {
    let body = "let buf = s.pool().alloc().await?; s.own(HOLE); Ok(())";
    check(&in_scope(body), ["buf.to_vec()", "buf"], ESCAPES);
    check(&in_scope("let first = s.own(7); s.own(HOLE); Ok(())"), ["*first", "first"], ESCAPES);
}

#[test]
fn a_child_or_a_defer_cannot_borrow_from_the_body() {
    for start in [r#"s.spawn("t","#, r#"s.defer("d", Duration::MAX,"#] {
        let body =
            format!("let local = String::new(); {start} async {{ HOLE.len(); Ok(()) }}); Ok(())");
        check(&in_scope(&body), ["outside", "local"], DANGLES);
    }
}

#[test]
fn what_a_scope_borrows_cannot_be_dropped_while_it_lives() {
    let program = r#"let data = String::new();
        let running = scope("s").fail_fast(async |s| -> R<_> { Ok(s.spawn("t", async { Ok(data.len()) }).await?) });
        HOLE"#;
    check(program, ["running.await; drop(data);", "drop(data); running.await;"], DANGLES);
}

#[test]
fn a_buffer_cannot_go_to_another_thread() {
    let body = "let buf = s.pool().alloc().await?; let it = HOLE; std::thread::scope(|t| { t.spawn(move || drop(it)); }); Ok(())";
    check(&in_scope(body), ["buf.to_vec()", "buf"], NOT_SEND);
}

#[test]
fn a_scope_without_a_policy_is_not_a_future() {
    let policy = ".fail_fast(async |_| R::Ok(()))";
    check(r#"scope("s")HOLE.await;"#, [policy, ""], &["E0277"]);
}
