// Package docs checks the Go code of the README and these pages.
//
// A block of Go is a whole file, declarations, statements or an expression. Statements see the
// names in prelude, and what earlier blocks of their page declared. A page declares any other
// name in a comment of one line, which readers do not see:
//
//	<!-- go: var invoices *warren.Queue; var charge func(context.Context, []byte) error -->
package docs

import (
	"bytes"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	module = "github.com/warren/warren"

	prelude = `var (
		ctx context.Context; err error; t *testing.T; body []byte
		b *warren.Broker; v *warren.Vhost; orders *warren.Exchange; q, emails *warren.Queue
		c *warren.Consumer; d *warren.Delivery
	)`
)

var (
	goBlock = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```$")
	hidden  = regexp.MustCompile(`(?m)^<!-- go: (.*) -->$`)
	// A block need not use what it declares, or what the checker imports for it.
	unused = regexp.MustCompile(`declared and not used|imported.* and not used|no new variables`)
)

func pages(t *testing.T) map[string]string {
	paths, err := filepath.Glob("*.md")
	require.NoError(t, err)
	top, err := filepath.Glob("../*.md")
	require.NoError(t, err)
	texts := map[string]string{}
	for _, path := range append(paths, top...) {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		texts[path] = string(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")))
	}
	require.NotEmpty(t, texts)
	return texts
}

func TestGoBlocksCompile(t *testing.T) {
	c := newChecker(t)
	for path, text := range pages(t) {
		assert.Empty(t, c.check(path, text))
	}
	for _, wrong := range []string{"q.Publish(ctx)", "warren.QueueConfig{Length: 1}", "missing.Close()", "func f() { q.Fly() }", "if {"} {
		assert.NotEmpty(t, c.check("wrong.md", "```go\n"+wrong+"\n```"), wrong)
	}
}

type checker struct {
	files    *token.FileSet
	importer types.Importer
	imports  string
}

func newChecker(t *testing.T) *checker {
	common := []string{
		"context", "crypto/tls", "crypto/x509", "encoding/json", "errors", "fmt", "log", "log/slog", "net", "net/http", "os", "os/signal", "testing", "testing/synctest", "time",
		"github.com/stretchr/testify/assert", "github.com/stretchr/testify/require", "golang.org/x/sync/errgroup",
	}
	c := &checker{files: token.NewFileSet(), imports: `import amqp "github.com/rabbitmq/amqp091-go";`}
	for _, path := range common {
		c.imports += fmt.Sprintf("import %q;", path)
	}
	list := func(args ...string) []string {
		cmd := exec.Command("go", append([]string{"list"}, args...)...)
		cmd.Stderr = os.Stderr
		out, err := cmd.Output()
		require.NoError(t, err)
		return strings.Split(strings.TrimSpace(string(out)), "\n")
	}
	for _, path := range list("-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, module+"/...") {
		if !strings.Contains(path, "/internal/") {
			c.imports, common = c.imports+fmt.Sprintf("import %q;", path), append(common, path)
		}
	}
	archives := map[string]string{}
	for _, line := range list(append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "github.com/rabbitmq/amqp091-go"}, common...)...) {
		path, archive, _ := strings.Cut(line, " ")
		archives[path] = archive
	}
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(archives[path]) })
	return c
}

// check returns the faults in a page's code, by line.
func (c *checker) check(path, text string) (faults []string) {
	var declarations, statements, closing string
	for _, m := range hidden.FindAllStringSubmatch(text, -1) {
		declarations += m[1] + "\n"
	}
	for _, at := range goBlock.FindAllStringSubmatchIndex(text, -1) {
		code := strings.TrimSpace(text[at[2]:at[3]])
		placed := fmt.Sprintf("\n//line %s:%d\n%s\n", path, 1+strings.Count(text[:at[2]], "\n"), code)
		expression, notExpression := parser.ParseExpr(code)
		_, isCall := expression.(*ast.CallExpr)
		switch {
		case c.parses(code):
			faults = append(faults, c.compile(placed, nil)...)
		case c.parses("package p\n" + code):
			declarations += placed
		case notExpression == nil && !isCall:
			statements += "_ =" + placed
		default:
			statements, closing = statements+"{"+placed, closing+"}"
		}
	}
	return append(faults, c.compile(
		"package p;"+c.imports+prelude+"\n"+declarations+"func _() error {\n"+statements+closing+"\nreturn nil }", unused)...)
}

func (c *checker) parses(source string) bool {
	_, err := parser.ParseFile(c.files, "", source, 0)
	return err == nil
}

func (c *checker) compile(source string, harmless *regexp.Regexp) (faults []string) {
	file, err := parser.ParseFile(c.files, "", source, 0)
	if err != nil {
		return []string{err.Error()}
	}
	cfg := types.Config{Importer: c.importer, Error: func(err error) {
		if harmless == nil || !harmless.MatchString(err.Error()) {
			faults = append(faults, err.Error())
		}
	}}
	_, _ = cfg.Check("p", c.files, []*ast.File{file}, nil) // Error has seen them all
	return faults
}
