//! Certificate and key files as people save them.

use crate::fixtures::{Protocol, in_service, text};
use axum::Router;
use axum::routing::get;
use ringfence_net::http::HttpServer;
use ringfence_net::tls;
use ringfence_testkit::{have_programs, output_of, run, scratch, with_epoll};
use std::fs;

/// A certificate for 127.0.0.1, and its key.
fn identity(name: &str) -> (String, String) {
    let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    let key = rcgen::KeyPair::generate().unwrap();
    (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
}

/// Ways to save the PEM blocks of `parts` as one file.
fn forms(parts: &[&str]) -> Vec<(&'static str, Vec<u8>)> {
    let each = |change: fn(&str) -> String| parts.iter().map(|it| change(it)).collect::<String>();
    let marked = format!("\u{feff}{}", parts.concat().replace('\n', "\r\n"));
    vec![
        ("clean", parts.concat().into()),
        ("Notepad's UTF-8", marked.clone().into()),
        ("PowerShell's UTF-16", marked.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("each with a mark", each(|it| format!("\u{feff}{it}")).into()),
        ("no final newlines", each(|it| it.trim_end().into()).into()),
        ("marks and no final newlines", each(|it| format!("\u{feff}{}", it.trim_end())).into()),
        ("indented", each(|it| format!("  {}", it.replace('\n', " \n  "))).into()),
        ("double-spaced", each(|it| it.replace('\n', "\n\n")).into()),
        (
            "with notes",
            each(|it| format!("Subject: x\n# -----BEGIN CERTIFICATE-----\n{it}")).into(),
        ),
    ]
}

#[test]
fn every_form_of_a_file_gives_every_certificate_and_the_key() {
    let (identities, dir) = ([identity("one"), identity("two")], scratch());
    let saved = |name, bytes| (fs::write(dir.join(name), bytes).unwrap(), dir.join(name)).1;
    let roots = forms(&[&identities[0].0, &identities[1].0]);
    for (certificate, key) in &identities {
        for ((form, roots), (_, both)) in roots.iter().zip(forms(&[certificate, key])) {
            println!("{form}");
            let server = tls::server_config(saved("both", both), dir.join("both")).unwrap();
            let client = tls::client_config(saved("roots", roots.clone())).unwrap();
            with_epoll(|builder| {
                let test = in_service(async |scope| {
                    let (http, hello) = (HttpServer::new().tls(server.clone()), get("hello"));
                    let server =
                        Protocol::Http1.serve_with(scope, http, Router::new().route("/", hello));
                    let client = Protocol::Http1.client().tls(client.clone()).build(scope);
                    let reply = client.get(format!("https://{}/", server.addr).parse().unwrap());
                    assert_eq!(text(reply.await.unwrap()).await, "hello");
                });
                run(&builder, test);
            });
        }
    }
}

#[test]
fn a_certificate_that_cannot_be_used_is_named_and_never_left_out() {
    let ((good, _), (other, _), dir) = (identity("one"), identity("two"), scratch());
    let without = |line: &str| other.replace(&format!("-----{line} CERTIFICATE-----"), "");
    for (bad, why) in [
        (other.replace("CERTIFICATE", "TRUSTED CERTIFICATE"), "TRUSTED CERTIFICATE"),
        (other.replace("CERTIFICATE", "PKCS7"), "PKCS7"),
        (other.replace("-----", "—–"), "BEGIN or END line"),
        (without("BEGIN"), "BEGIN or END line"),
        (without("END"), "END line"),
        (other.replace('\n', " "), "BEGIN or END line"),
        (other.replacen("MII", "M?I", 1), "is damaged"),
        (other.replacen("MII", "AAA", 1), "is not valid"),
    ] {
        for both in [format!("{good}{bad}"), format!("{bad}{good}")] {
            fs::write(dir.join("roots"), both).unwrap();
            let error = tls::client_config(dir.join("roots")).unwrap_err().to_string();
            assert!(error.contains(why), "{why}: {error}");
        }
    }
}

#[test]
fn an_encrypted_key_is_named_as_one() {
    if !have_programs(&["openssl"]) {
        return;
    }
    let ((certificate, key), dir) = (identity("one"), scratch());
    let [chain, plain, locked] = ["chain", "plain", "locked"].map(|name| dir.join(name));
    fs::write(&chain, certificate).and(fs::write(&plain, key)).unwrap();
    for format in ["", "-traditional"] {
        let encrypt = format!("openssl pkey -aes128 -passout pass:test {format} -in");
        fs::write(&locked, output_of(&format!("{encrypt} {}", plain.display()))).unwrap();
        let error = tls::server_config(&chain, &locked).unwrap_err().to_string();
        assert!(error.contains("the key is encrypted"), "{error}");
    }
}
