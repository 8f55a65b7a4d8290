version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - forbidigo
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - testifylint
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    forbidigo:
      forbid:
        - pattern: ^(fmt\.Print(f|ln)?|print(ln)?|log\.(Print|Fatal|Panic).*|os\.Exit|signal\.Notify.*)$
          msg: a library neither prints, exits nor handles signals
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,*testing.B,testing.TB" }]
        - name: context-keys-type
        - name: error-return
        - name: error-strings
        - name: exported
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-naming
    testifylint:
      # Whether a failed check should end its test is the author's call.
      disable: [require-error]
  exclusions:
    presets: [std-error-handling]
    rules:
      # Programs and tests may print and exit.
      - path: (^|/)(bench|examples|cmd)/|(^|/)main\.go$|_test\.go$
        linters: [forbidigo]
      - path: _test\.go$
        text: exitAfterDefer

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/warren/warren]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
