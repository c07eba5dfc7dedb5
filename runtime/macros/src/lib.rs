//! The `main` and `test` attributes of ringfence. Use them through its feature `macros`.

#![forbid(unsafe_code)]

use proc_macro::TokenStream;
use proc_macro2::Span;
use quote::{quote, quote_spanned};
use syn::{Error, Expr, ItemFn, ReturnType, parse_macro_input};

/// Runs an `async fn main` on one runtime with the default settings, on the main thread.
///
/// A server that should use every CPU calls `Cores` or `ringfence_net::Server` from a plain `main`.
#[proc_macro_attribute]
pub fn main(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let none = syn::meta::parser(|argument| {
        Err(argument.error("`main` takes no arguments: for settings, use `Runtime::builder`"))
    });
    parse_macro_input!(arguments with none);
    expand(parse_macro_input!(function), None).unwrap_or_else(Error::into_compile_error).into()
}

/// Makes an `async fn` a test, on a runtime of its own.
///
/// With `#[ringfence::test(seeds = 0..100)]` it runs on the simulator, once for each seed. That
/// needs the feature `sim`. A failure prints its seed.
#[proc_macro_attribute]
pub fn test(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let mut seeds = None;
    let options = syn::meta::parser(|argument| {
        if !argument.path.is_ident("seeds") {
            return Err(argument.error("the only argument is `seeds`, as in `seeds = 0..100`"));
        }
        seeds = Some(argument.value()?.parse()?);
        Ok(())
    });
    parse_macro_input!(arguments with options);
    let test = expand(parse_macro_input!(function), seeds);
    test.map_or_else(Error::into_compile_error, |test| quote!(#[::core::prelude::v1::test] #test))
        .into()
}

fn expand(function: ItemFn, seeds: Option<Expr>) -> syn::Result<proc_macro2::TokenStream> {
    let ItemFn { attrs, vis, mut sig, block, .. } = function;
    if sig.asyncness.is_none() || !sig.inputs.is_empty() {
        return Err(Error::new_spanned(sig, "this must be an `async fn` with no arguments"));
    }
    let (inner, name) = (quote!(#sig #block), sig.ident.clone());
    sig.asyncness = None;
    let run = match seeds {
        // The variables must not shadow a function of the same name.
        None => quote_spanned! { Span::mixed_site() =>
            match ::ringfence::Runtime::new() {
                ::core::result::Result::Ok(runtime) => runtime.block_on(#name()),
                ::core::result::Result::Err(error) => ::core::panic!("ringfence cannot start: {}", error),
            }
        },
        Some(seeds) => {
            // An `Err` becomes a panic inside the run, which is what prints the seed.
            sig.output = ReturnType::Default;
            quote! {
                ::ringfence::sim::run(#seeds, async || {
                    let status = ::std::process::Termination::report(#name().await);
                    ::core::assert!(status == ::std::process::ExitCode::SUCCESS, "the test returned an error");
                })
            }
        }
    };
    Ok(quote!(#(#attrs)* #vis #sig { #inner #run }))
}
