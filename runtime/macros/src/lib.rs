//! The attributes of ringfence. Use them through its feature `macros`.

#![forbid(unsafe_code)]

use proc_macro::TokenStream;
use proc_macro2::{Span, TokenTree};
use quote::{quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::{Error, Expr, FnArg, ItemFn, PatType, ReturnType, parse_macro_input, parse_quote};

/// Runs an `async fn main` on one runtime, on the main thread.
///
/// With `#[ringfence::main(tokio)]` that runtime hosts tokio, which needs the feature `tokio`.
///
/// The function may take a scope, as in `async fn main(s: &Scope<io::Error>) -> io::Result<()>`. It is
/// then the body of a fail-fast scope named `main`, and returns that scope's first cause. Its error
/// type must convert from `Cancelled`.
///
/// A server that should use every CPU uses `Cores` or `ringfence_net::Server`.
#[proc_macro_attribute]
pub fn main(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let mut runtime = Runtime::Plain;
    let options = syn::meta::parser(|argument| {
        if !argument.path.is_ident("tokio") {
            let message =
                "the only argument is `tokio`: for other settings, use `Runtime::builder`";
            return Err(argument.error(message));
        }
        runtime.choose(&argument, Runtime::HostingTokio)
    });
    parse_macro_input!(arguments with options);
    expand(parse_macro_input!(function), runtime).unwrap_or_else(Error::into_compile_error).into()
}

/// Makes an `async fn` a test, on a runtime of its own. It may take a scope, and host tokio, as
/// [`main`](macro@main) does. The scope has the function's name.
///
/// With `#[ringfence::test(seeds = 0..100)]` it runs on the simulator, once for each seed. That
/// needs the feature `sim`. A failure prints its seed.
#[proc_macro_attribute]
pub fn test(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let mut runtime = Runtime::Plain;
    let options = syn::meta::parser(|argument| {
        if argument.path.is_ident("tokio") {
            runtime.choose(&argument, Runtime::HostingTokio)
        } else if argument.path.is_ident("seeds") {
            runtime.choose(&argument, Runtime::Simulated(Box::new(argument.value()?.parse()?)))
        } else {
            Err(argument.error("the arguments are `tokio`, and `seeds` as in `seeds = 0..100`"))
        }
    });
    parse_macro_input!(arguments with options);
    let test = expand(parse_macro_input!(function), runtime);
    test.map_or_else(Error::into_compile_error, |test| quote!(#[::core::prelude::v1::test] #test))
        .into()
}

/// Makes the future of an `async fn` `Send`, as axum and tonic demand of a handler, by putting its
/// body in a `Local`. The body may then use scopes, timers, sockets and clients across its waits.
///
/// The arguments must be `Send` themselves. A call that has begun on one thread panics if it is polled
/// on another, which no ringfence runtime does.
#[proc_macro_attribute]
pub fn local(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let none = syn::meta::parser(|argument| Err(argument.error("`local` takes no arguments")));
    parse_macro_input!(arguments with none);
    let ItemFn { attrs, vis, sig, block, .. } = parse_macro_input!(function);
    if sig.asyncness.is_none() {
        return Error::new_spanned(sig, "this must be an `async fn`").into_compile_error().into();
    }
    // The block's type is left to inference, and so `?` and coercions in it need to be told.
    let hint = match &sig.output {
        ReturnType::Type(_, output) if !mentions_impl(quote!(#output)) => quote! {
            if let ::core::option::Option::Some(output) = ::core::option::Option::None::<#output> {
                return output;
            }
        },
        _ => quote!(),
    };
    let body = block.stmts;
    // Without `move`, so that the arguments live and are dropped as in any function.
    quote!(#(#attrs)* #vis #sig { ::ringfence::Local::new(async { #hint #(#body)* }).await }).into()
}

fn mentions_impl(tokens: proc_macro2::TokenStream) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => mentions_impl(group.stream()),
        token => token.to_string() == "impl",
    })
}

enum Runtime {
    Plain,
    HostingTokio,
    /// With its seeds.
    Simulated(Box<Expr>),
}

impl Runtime {
    fn choose(&mut self, argument: &ParseNestedMeta<'_>, choice: Runtime) -> syn::Result<()> {
        match std::mem::replace(self, choice) {
            Runtime::Plain => Ok(()),
            _ => Err(argument.error("give one argument: the simulator cannot host tokio")),
        }
    }
}

fn expand(mut function: ItemFn, runtime: Runtime) -> syn::Result<proc_macro2::TokenStream> {
    if function.sig.asyncness.is_none() || function.sig.inputs.len() > 1 {
        let message =
            "this must be an `async fn` with no arguments, or with a scope as its only one";
        return Err(Error::new_spanned(function.sig, message));
    }
    open_scope(&mut function)?;
    let ItemFn { attrs, vis, mut sig, block, .. } = function;
    let (inner, name) = (quote!(#sig #block), sig.ident.clone());
    sig.asyncness = None;
    let run = if let Runtime::Simulated(seeds) = runtime {
        // An `Err` becomes a panic inside the run, which is what prints the seed.
        sig.output = ReturnType::Default;
        quote! {
            ::ringfence::sim::run(#seeds, async || {
                let status = ::std::process::Termination::report(#name().await);
                ::core::assert!(status == ::std::process::ExitCode::SUCCESS, "the test returned an error");
            })
        }
    } else {
        let settings = matches!(runtime, Runtime::HostingTokio).then(|| quote!(.tokio(true)));
        // The variables must not shadow a function of the same name.
        quote_spanned! { Span::mixed_site() =>
            match ::ringfence::Runtime::builder() #settings .build() {
                ::core::result::Result::Ok(runtime) => runtime.block_on(#name()),
                ::core::result::Result::Err(error) => ::core::panic!("ringfence cannot start: {}", error),
            }
        }
    };
    Ok(quote!(#(#attrs)* #vis #sig { #inner #run }))
}

/// Turns a function that takes a scope into one that opens it.
fn open_scope(function: &mut ItemFn) -> syn::Result<()> {
    let ItemFn { sig, block, .. } = function;
    let Some(argument) = std::mem::take(&mut sig.inputs).into_iter().next() else { return Ok(()) };
    let (FnArg::Typed(PatType { pat, ty, .. }), ReturnType::Type(_, output)) =
        (&argument, &sig.output)
    else {
        let message = "a function that takes a scope returns a `Result`, as in `async fn main(s: &Scope<io::Error>) -> io::Result<()>`";
        return Err(Error::new_spanned(argument, message));
    };
    let (name, body) = (sig.ident.to_string(), &block.stmts);
    let scope = syn::Ident::new("scope", Span::mixed_site());
    // In a `let`, the lifetimes of the type are inferred.
    **block = parse_quote!({
        ::ringfence::scope(#name)
            .fail_fast(async |#scope| -> #output { let #pat: #ty = #scope; #(#body)* })
            .await
            .map_err(::ringfence::ScopeError::into_cause)
    });
    Ok(())
}
