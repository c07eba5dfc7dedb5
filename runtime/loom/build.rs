//! Makes the runtime's `inbox.rs` use `model.rs`, in this package only.

fn main() {
    println!("cargo::rustc-cfg=ringfence_loom");
    println!("cargo::rerun-if-changed=build.rs");
}
